"""Process-wide state that one test must not hand to the next."""

import os
import random
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_ddp._common.environment import replace_environ

_CURRENT_TEST = "PYTEST_CURRENT_TEST"


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _chdir(path: str | None) -> None:
    if path is not None and os.path.isdir(path):
        os.chdir(path)


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Set through the per-backend interface, which this one cannot read.
        return None


#: How to read and to write each setting.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (_cwd, _chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda d: torch.set_default_device(None if d.type == "cpu" else d)),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (_matmul_precision, lambda value: torch.set_float32_matmul_precision(value or "highest")),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
]


@dataclass
class Snapshot:
    environ: dict[str, str]
    values: list[Any]

    @classmethod
    def take(cls) -> "Snapshot":
        return cls(os.environ.copy(), [read() for read, _ in _SETTINGS])

    def restore(self) -> None:
        if _CURRENT_TEST in os.environ:
            self.environ[_CURRENT_TEST] = os.environ[_CURRENT_TEST]
        replace_environ(self.environ)
        for (read, write), value in zip(_SETTINGS, self.values, strict=True):
            if read() != value:
                write(value)

    def absorb(self, before: "Snapshot", after: "Snapshot") -> None:
        """Make the changes from `before` to `after` part of this snapshot."""
        for name in before.environ.keys() - after.environ.keys():
            self.environ.pop(name, None)
        self.environ.update(after.environ.items() - before.environ.items())
        changes = zip(self.values, before.values, after.values, strict=True)
        self.values = [own if old == new else new for own, old, new in changes]


class Generators:
    """Seeds the global random generators by test and rank.

    Forked ranks start with equal generators, so their models would start equal too, and a
    missing broadcast would go unseen. A generator that a wider-scoped fixture has seeded
    instead starts each test where that fixture left it.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pinned: dict[object, list[Callable[[], object]]] = {}

    def seed(self, nodeid: str) -> None:
        seed = zlib.crc32(f"{nodeid} {self._rank}".encode(errors="replace"))
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(seed)
        for restorers in self._pinned.values():
            for restore in restorers:
                restore()

    def fingerprints(self) -> list[object]:
        numpy = sys.modules.get("numpy.random")
        numpy_state = numpy and numpy.get_state(legacy=False)["state"]
        key = numpy_state and numpy_state.get("key")
        return [torch.initial_seed(), random.getstate(), key if key is None else key.tobytes()]

    def pin_changes(self, owner: object, before: list[object]) -> None:
        changed = [old != new for old, new in zip(before, self.fingerprints(), strict=True)]
        restorers: list[Callable[[], object]] = []
        if changed[0]:
            seed, torch_state = torch.initial_seed(), torch.get_rng_state()
            restorers += [lambda: torch.manual_seed(seed), lambda: torch.set_rng_state(torch_state)]
        if changed[1]:
            python_state = random.getstate()
            restorers.append(lambda: random.setstate(python_state))
        if changed[2] and before[2] is not None:
            numpy = sys.modules["numpy.random"]
            numpy_state = numpy.get_state()
            restorers.append(lambda: numpy.set_state(numpy_state))
        self._pinned[owner] = restorers

    def unpin(self, owner: object) -> None:
        self._pinned.pop(owner, None)
