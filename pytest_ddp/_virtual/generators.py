"""A random generator for each GPU, with other numbers than the CPU's.

As on a GPU, its state is a seed and an offset, so checkpoints and DTensor's tracker can read it.
For the length of a draw, a CPU generator is given a state that is a hash of those two.
"""

import hashlib
import secrets
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._compat.torch import modes
from pytest_ddp._virtual import driver, labels, mixtures
from pytest_ddp._virtual.driver import CPU

__tracebackhide__ = True

_RealGenerator = torch.Generator
_STATE = struct.Struct("<QQ")
#: CUDA's offsets are multiples of four.
_OFFSET_PER_DRAW = 4
_COMPOSITE_DRAWS = (
    "dropout", "multi_head_attention", "gumbel_softmax", "fractional_max_pool", "kaiming_",
)  # fmt: skip
#: DataParallel's threads draw at the same time, and there is one default generator to lend.
_lock = threading.RLock()
#: Each GPU's own, by its index on the node.
_defaults: dict[int, "GpuGenerator"] = {}


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    """The generators that torch makes natively, such as its default, count as instances too."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _RealGenerator) if cls is Generator else type(value) is cls


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> "Generator":
        with modes.real_world():
            is_on_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
        kind = GpuGenerator if is_on_gpu else cls
        return _RealGenerator.__new__(kind, "cpu" if is_on_gpu else device)  # type: ignore[call-arg]

    def __init__(self, device: Any = "cpu") -> None:
        pass

    def set_state(self, state: Tensor) -> Any:
        return super().set_state(require_state_on_cpu(state))


class GpuGenerator(Generator):
    """The generator of one virtual GPU."""

    def __init__(self, device: Any = "cuda") -> None:
        self._device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
        self.manual_seed(_RealGenerator().initial_seed())

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (self._device,), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "GpuGenerator":
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "GpuGenerator":
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        packed = _STATE.pack(self._seed, self._offset)
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> "GpuGenerator":
        if require_state_on_cpu(state).numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    @contextmanager
    def lent_to(self, real: torch.Generator) -> Iterator[None]:
        """Let a CPU generator give this one's next numbers. If it gives any, this one moves on."""
        key = hashlib.shake_128(_STATE.pack(self._seed, self._offset))
        with _lock:
            with modes.real_world():
                own, lent = _RealGenerator.get_state(real), modes.cpu_state_from(key.digest)
                _RealGenerator.set_state(real, lent)
            try:
                yield
            finally:
                with modes.real_world():
                    if not torch.equal(_RealGenerator.get_state(real), lent):
                        self._offset += _OFFSET_PER_DRAW
                    _RealGenerator.set_state(real, own)


def default_generators() -> tuple[GpuGenerator, ...]:
    """Return those of the GPUs that this process sees. As in CUDA, each starts at a random seed."""
    visible = driver.visible_gpus()
    for index, gpu in enumerate(visible):
        if gpu not in _defaults:
            _defaults[gpu] = GpuGenerator(index)
            _defaults[gpu].seed()
    return tuple(_defaults[gpu] for gpu in visible)


def drawing_on(index: int) -> Any:
    """Return a block in which torch's default generator stands for that of this GPU."""
    torch.cuda.init()
    return _defaults[driver.visible_gpus()[index]].lent_to(torch.default_generator)


def is_composite_draw(name: str) -> bool:
    """Say whether this Python function of torch's may draw, although no operator has its name."""
    return any(part in name for part in _COMPOSITE_DRAWS)


def draw(device: int | None, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may draw, with the generator that it would use on this device."""
    given = next((v for v in (*args, *kwargs.values()) if isinstance(v, _RealGenerator)), None)
    if given is not None and device is not None:
        _require_type(given, "cpu" if device == CPU else "cuda")
    if isinstance(given, GpuGenerator):
        with given.lent_to(given):
            return func(*args, **kwargs)
    if given is not None or device is None or device == CPU:
        return func(*args, **kwargs)
    with drawing_on(device):
        return func(*args, **kwargs)


def _require_type(generator: torch.Generator, wanted: str) -> None:
    if generator.device.type != wanted:
        raise RuntimeError(
            f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'"
            f"\nRemedy: make it with torch.Generator(device='{wanted}'), or draw on its own device."
        )


def require_state_on_cpu(state: Tensor) -> Tensor:
    label = labels.label_of(state) if isinstance(state, Tensor) else None
    if label is not None and label.device != CPU:
        remedy = "pass state.cpu(); map_location moves a checkpoint's random state to the GPU too"
        problem = "RNG state must be a torch.ByteTensor"
        mixtures.refuse(problem, state, remedy=remedy, kind=TypeError)
    return state
