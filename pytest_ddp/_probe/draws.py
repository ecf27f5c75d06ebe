"""Recording the random numbers of a job, and giving them to a run of it on fewer ranks.

A *site* is a line that draws. Each rank appends a site's draws to a file of its own. The run on
fewer ranks reads a larger run's files, in one of two ways. If both runs draw as much on a rank, as
for a shuffle, it takes the first rank's draws whole. Otherwise the ranks have drawn for their own
samples, and it takes the rows of them all, joined as their samples are.
"""

import functools
import itertools
import math
import pickle
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import currentframe
from types import FrameType
from typing import Any
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from pytest_ddp._common.stacks import is_harness, is_standard_library, users_place
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import stdlib
from pytest_ddp._compat.torch import files, passes
from pytest_ddp._compat.torch.draws import Draw
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.forwards import is_initializing
from pytest_ddp._probe.recorders import Subscription
from pytest_ddp._protocol.jobs import DrawKind, DrawSite, Replay, ReplayedSite
from pytest_ddp._state.hashing import key_of

#: A larger draw is a whole synthetic data set. Its digest is kept, and not its numbers.
_MOST_ELEMENTS = 1 << 24
#: A mask that keeps at least this share is dropout's. One that keeps less picks tokens or patches.
_LEAST_KEPT = 0.5
#: So many samplers may be in the middle of an epoch.
_OPEN_SAMPLERS = 8
_PYTHON_FUNCTIONS = ("betavariate", "gauss", "randint", "random", "randrange", "uniform")
_PYTHON_CHOICES = ("choice", "choices", "sample")
_NUMPY_METHODS = (
    "beta", "binomial", "choice", "normal", "permutation", "random", "standard_normal", "uniform"
)  # fmt: skip


class JobDraws:
    """Sees each draw of a rank's main thread, but for those of weights and of a data set's samples.

    Dropout is made to keep every element. It then scales as it does, and needs no replay.
    """

    def __init__(self, folder: str, replay: Replay | None) -> None:
        self._folder, self._replay = folder, replay
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self.sites: dict[str, DrawSite] = {}
        #: The modules that are running, innermost last.
        self.modules: list[nn.Module] = []
        self._is_paused = False
        #: For each line, a number for each module that it has drawn in.
        self._callers: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._latest_steps: dict[str, int] = {}
        self._streams: dict[str, Iterator[Any]] = {}
        #: What was replayed since the last update, by the state of the generator.
        self._replayed: dict[int, Tensor] = {}
        self._samplers: deque[FrameType] = deque(maxlen=_OPEN_SAMPLERS)

    def subscriptions(self) -> Iterator[Subscription]:
        yield hooks.before_module, lambda module, _: self.modules.append(module)
        yield hooks.after_module, lambda *_: self.modules.__delitem__(slice(-1, None))
        yield hooks.after_draw, self._after_draw
        yield steps.after_update, lambda _: self._replayed.clear()
        yield passes.standing_in(torch, "randperm", self._randperm)
        own = random.Random  # The modules' functions are methods that were bound long ago.
        for name in _PYTHON_FUNCTIONS:
            yield mock.patch.object(random, name, self._watched(getattr(random, name)))
            yield mock.patch.object(own, name, self._watched(getattr(own, name)))
        for name in _PYTHON_CHOICES:
            yield mock.patch.object(random, name, _by_index(self._watched(getattr(random, name))))
            yield mock.patch.object(own, name, _by_index(self._watched(getattr(own, name)), 1))
        for name in (*_NUMPY_METHODS, "rand", "randint", "randn"):
            yield mock.patch.object(numpy.random, name, self._watched(getattr(numpy.random, name)))
            method = self._watched(getattr(numpy.random.RandomState, name))
            yield stdlib.replacing(numpy.random.RandomState, name, method)
        yield mock.patch.object(numpy.random, "default_rng", self._numpy_generators())

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _is_own_thread(self) -> bool:
        return (os.getpid(), threading.get_ident()) == (self._pid, self._thread)

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # What the system draws, such as a run's id, must not come again in another run.
            if not self._is_own_thread() or (args and isinstance(args[0], random.SystemRandom)):
                return function(*args, **kwargs)
            with self.paused():  # One method may call another, as `choice` does `randint`.
                drawn = function(*args, **kwargs)
            if self._is_paused or numpy.asarray(drawn).dtype.kind not in "biuf":
                return drawn
            is_order = function.__name__ == "permutation"
            return self._take(drawn, "order" if is_order else "numbers", function.__name__)

        return draw

    def _numpy_generators(self) -> Callable[..., Any]:
        """Return a `default_rng` whose generators are watched. Their own class is immutable."""
        base, make = numpy.random.Generator, numpy.random.default_rng
        names = (*_NUMPY_METHODS, "integers")
        watched = type("Generator", (base,), {n: self._watched(getattr(base, n)) for n in names})
        return lambda seed=None: watched(make(seed).bit_generator)

    def _randperm(self, randperm: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        order, frame = randperm(*args, **kwargs), _caller()
        if frame is not None and isinstance(frame.f_locals.get("self"), RandomSampler):
            if frame in self._samplers:  # It ends each epoch with one that it does not use.
                return order
            self._samplers.append(frame)
        replayed: Tensor = self._take(order, "order", "randperm")
        return order.copy_(replayed)

    def _after_draw(self, draw: Draw) -> None:
        if not draw.operator or self._is_paused:  # NumPy's come through `_watched`.
            return
        if self._is_dropout(draw):
            draw.keep_all()
            self._take(draw.numbers, "dropout", draw.operator, digest=key_of(draw.state))
        elif passes.is_in_backward():  # An activation checkpoint draws the same again.
            draw.numbers.copy_(self._replayed.get(key_of(draw.state), draw.numbers))
        elif not (isinstance(draw.argument, nn.Parameter) or _is_a_loaders_seed(draw)):
            # The first argument of `multinomial` is a count, which may be one rank's share.
            scalars = draw.scalars[draw.operator == "multinomial" :]
            replayed = self._take(draw.numbers, "numbers", f"{draw.operator} {scalars}")
            if replayed is not draw.numbers:
                self._replayed[key_of(draw.state)] = replayed
                draw.numbers.copy_(replayed)

    def _is_dropout(self, draw: Draw) -> bool:
        if draw.kept_share < _LEAST_KEPT:
            return False
        frame = _caller()
        is_torchs = frame is not None and frame.f_code.co_filename == nn.functional.__file__
        return is_torchs or bool(self.modules) or passes.is_in_backward()

    def _take(self, drawn: Any, kind: DrawKind, function: str, digest: int = 0) -> Any:
        """Record a draw. Return the larger run's in its place, or else the very same object."""
        frame = _caller()
        if not self._is_own_thread() or self._is_paused or frame is None or is_initializing():
            return drawn
        if is_standard_library(frame.f_code.co_filename) or passes.is_in_backward():
            return drawn
        with self.paused():
            site = self._site(drawn, kind, function, frame)
            if kind != "dropout":
                drawn = self._replacement(site.key, drawn)
                own = drawn.detach().cpu().clone() if isinstance(drawn, Tensor) else drawn
                digest = key_of(own)
                if math.prod(_shape(drawn)) <= _MOST_ELEMENTS:
                    with open(site.path, "ab") as file:
                        pickle.dump(own, file)
            site.digest = key_of(site.digest, digest)
        return drawn

    def _site(self, drawn: Any, kind: DrawKind, function: str, frame: FrameType) -> DrawSite:
        shape, step = _shape(drawn), steps.in_progress()
        # One rank's shuffle comes from another sampler, and so another line, than several ranks'.
        key = f"{function} {shape}"
        if kind != "order":
            line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            callers = self._callers[line]
            module = callers.setdefault(id(self.modules[-1]) if self.modules else 0, len(callers))
            key = f"{function} {line} {module} {torch.is_grad_enabled()}"
        if key not in self.sites:
            path = f"{self._folder}/draws-{self._pid}-{len(self.sites)}"
            self.sites[key] = DrawSite(key, kind, users_place(), path, shape)
        site = self.sites[key]
        site.steps += self._latest_steps.get(key) != step
        site.elements += math.prod(shape) * (site.steps == 1)
        site.is_for_training |= torch.is_grad_enabled()
        self._latest_steps[key] = step
        return site

    def _replacement(self, key: str, drawn: Any) -> Any:
        if self._replay is None or (site := self._replay.sites.get(key)) is None:
            return drawn
        if key not in self._streams:
            is_whole = site.dim is None
            self._streams[key] = _stored(site.paths[0]) if is_whole else _rows(site, self._replay)
        if site.dim is None:
            whole = next(self._streams[key], drawn)
            return whole if _shape(whole) == _shape(drawn) else drawn
        if not _shape(drawn) and not isinstance(drawn, Tensor):
            return next(self._streams[key], drawn)
        filled = drawn.detach().clone() if isinstance(drawn, Tensor) else numpy.array(drawn)
        rows = _rows_first(filled, site.dim)
        for number, row in zip(range(len(rows)), self._streams[key], strict=False):
            # Batches may be padded to different lengths.
            common = tuple(map(slice, map(min, rows.shape[1:], row.shape)))
            rows[(number, *common)] = row[common]
        return filled.tolist() if isinstance(drawn, list) else filled


def _by_index(choose: Callable[..., Any], at: int = 0) -> Callable[..., Any]:
    """Let `random.choice` or the like draw positions, which can be stored whatever is at them."""

    @functools.wraps(choose)
    def draw(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) <= at or not hasattr(items := args[at], "__getitem__"):
            return choose(*args, **kwargs)
        chosen = choose(*args[:at], range(len(items)), *args[at + 1 :], **kwargs)
        return [items[n] for n in chosen] if isinstance(chosen, list) else items[chosen]

    return draw


def _caller() -> FrameType | None:
    frame = currentframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not (is_harness(path) or path.startswith(files.PASSAGES)):
            break
        frame = frame.f_back
    return frame


def _is_a_loaders_seed(draw: Draw) -> bool:
    frame = None if draw.numbers.ndim else _caller()
    return frame is not None and frame.f_code.co_filename.startswith(files.DATA)


def _shape(drawn: Any) -> list[int]:
    return list(drawn.shape if isinstance(drawn, Tensor) else numpy.shape(drawn))


def _rows_first(drawn: Any, dim: int) -> Any:
    """Return a view in which this dimension is the first. A single number is one row."""
    if isinstance(drawn, Tensor):
        return torch.atleast_1d(drawn).movedim(dim, 0)
    return numpy.moveaxis(numpy.atleast_1d(drawn), dim, 0)


def _stored(path: str) -> Iterator[Any]:
    position, size = 0, os.path.getsize(path) if os.path.exists(path) else 0
    while position < size:
        with open(path, "rb") as file:
            file.seek(position)
            drawn, position = pickle.load(file), file.tell()
        yield drawn


def _rows(site: ReplayedSite, replay: Replay) -> Iterator[Any]:
    """Yield this rank's share of the rows that all ranks of the larger run drew at a site."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    own, count, dealt = replay.shares[rank], max(replay.shares) + 1, itertools.count()
    for draws in itertools.zip_longest(*map(_stored, site.paths)):
        by_rank = [
            list(_rows_first(drawn, site.dim or 0)) if _has_rows(drawn) else [drawn]
            for drawn in draws
            if drawn is not None
        ]
        rows = replay.joined(by_rank)
        if replay.is_interleaved:
            yield from (row for row in rows if next(dealt) % count == own)
        else:
            yield from rows[own * len(rows) // count : (own + 1) * len(rows) // count]


def _has_rows(drawn: Any) -> bool:
    return isinstance(drawn, Tensor) or bool(_shape(drawn))
