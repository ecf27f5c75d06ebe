"""Following each model's forward passes, and telling which of them were trained on.

Only the outermost module that has parameters counts. Its pass was trained on if a backward pass
has reached its output, which sets evaluation apart even where that forgets `no_grad`.
"""

import inspect
import math
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pytest_ddp._common.containers import walk_leaves
from pytest_ddp._common.stacks import users_place
from pytest_ddp._compat.torch import passes, wrappers
from pytest_ddp._compat.torch.draws import Draw
from pytest_ddp._probe import hooks
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._state import hashing, tensors
from pytest_ddp.trace.journal import JournalWriter
from pytest_ddp.trace.records import RandomDraw, TrainedBatch, TrainedModel

#: The most draws that are kept of one forward pass, and from between two.
_MOST_DRAWS = 64
#: So many of a draw's numbers identify it: even a mask of this length is one in four billion.
_FIRST_NUMBERS = 32
#: Two unrelated runs of this many numbers rise and fall alike once in 20,000 times.
_FEWEST_TO_ORDER = 8
#: Larger broadcasts are of weights, and would take long to search.
_MOST_SEARCHED_BYTES = 1 << 24


@dataclass(eq=False)
class Forward:
    """One forward pass with gradients on."""

    module: nn.Module
    model: TrainedModel
    batch: TrainedBatch
    #: The shape and the hash of each of its inputs.
    shapes: list[list[int]]
    input_keys: list[int]
    #: Its first input is another model's output, as in a pipeline's later stages.
    takes_activations: bool
    is_reached: bool = False
    #: For a subclass, which may note more.
    notes: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class _LooseDraw:
    """A draw outside any model. It may be noise for the batch, or something else altogether."""

    draw: RandomDraw
    is_like_another: bool
    key: int
    #: Where the tensor is that was filled, or whose shape was taken.
    address: int
    is_without_gradients: bool


class ForwardWatcher(Recorder):
    """Calls `on_trained` for each forward pass that is trained on. A subclass fills the hooks."""

    def __init__(self, journal: JournalWriter, checks: Iterable[str]) -> None:
        super().__init__(journal, checks)
        self._models: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._model_counts: Counter[int] = Counter()
        #: The outermost module that is running, in which thread, and its pass if gradients are on.
        self._root: nn.Module | None = None
        self._thread = 0
        self.forward: Forward | None = None
        self._loose: deque[_LooseDraw] = deque(maxlen=_MOST_DRAWS)
        #: The draws since the last backward pass, each with its first numbers.
        self._recent: deque[tuple[RandomDraw, Tensor]] = deque(maxlen=2 * _MOST_DRAWS)
        self._reached: dict[Forward, None] = {}
        self._loss = ""
        #: Above 0 while a loader works, whose draws are not the loop's.
        self.loaders_at_work = 0

    def subscriptions(self) -> Iterator[Subscription]:
        yield hooks.before_module, self._before_module
        yield hooks.after_module, self._after_module
        yield hooks.before_backward, self.before_backward
        yield hooks.after_backward, self.settle
        if self.wants_samples():
            yield hooks.after_draw, self._note_draw
            yield hooks.before_collective, self._note_sharing

    def wants_samples(self) -> bool:
        """Say whether inputs are still worth hashing."""
        return True

    def on_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A module is about to run within `forward`."""

    def on_module_end(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A module has run within `forward`. `args` are as its own hooks have left them."""

    def on_forward(self, forward: Forward) -> None:
        """A pass begins."""

    def on_evaluation(self) -> None:
        """A trainable model runs with gradients off."""

    def on_trained(self, forward: Forward) -> None:
        """A backward pass has gone through this pass."""

    def before_backward(self, losses: Any) -> None:
        leaves = (leaf for _, leaf in walk_leaves(losses) if isinstance(leaf, Tensor))
        self._loss = str(hashing.key_of(*filter(passes.has_values, leaves)))

    def settle(self) -> None:
        """Hand on the passes that a backward pass has reached, each with the draws that fed it."""
        reached, self._reached = list(self._reached), {}
        for forward in reversed(reached):
            fed = [loose for loose in self._loose if _may_feed(loose, forward)]
            forward.batch.draws[:0] = [_as_fed(loose, forward) for loose in fed]
            for shared in forward.batch.shared_inputs:
                shared.draws_before += len(fed)
            forward.batch.loss = self._loss
            self.on_trained(forward)
        if reached:
            self._loose.clear()
            self._recent.clear()

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._root is None:
            if passes.is_in_backward() or self.loaders_at_work:
                return
            if next(module.parameters(), None) is None:
                return
            self._begin(module, args)
        if self.forward is not None and threading.get_ident() == self._thread:
            self.on_module(module, args)

    def _begin(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._root, self._thread = module, threading.get_ident()
        if not any(p.requires_grad for p in module.parameters()):
            return
        if not torch.is_grad_enabled():
            self._loose.clear()  # Noise for evaluation is often the same on all ranks, by design.
            self.on_evaluation()
            return
        inputs = hashing.readable_columns([args, passes.keyword_arguments()])
        columns = [column for column in inputs if isinstance(column, Tensor)]
        hashed, model = columns if self.wants_samples() else [], self._model_of(module)
        elements = sum(column.numel() for column in columns[:1])
        batch = TrainedBatch(model.name, users_place(), hashing.samples_in(hashed), elements)
        shapes, input_keys = [list(c.shape) for c in columns], list(map(hashing.key_of, hashed))
        takes_activations = bool(columns) and columns[0].requires_grad
        self.forward = Forward(module, model, batch, shapes, input_keys, takes_activations)
        self.on_forward(self.forward)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._root is None or threading.get_ident() != self._thread:
            return
        forward = self.forward
        if forward is not None:
            self.on_module_end(module, args)
        if module is not self._root:
            return
        self._root = self.forward = None
        if forward is not None and output is not None:
            results = [leaf for _, leaf in walk_leaves(output) if isinstance(leaf, Tensor)]
            for result in filter(passes.has_values, results):
                passes.on_backward_through(result, partial(self._reach, forward))
            if not results:  # It has returned some object, such as a distribution.
                self._reach(forward)

    def _reach(self, forward: Forward) -> None:
        if not forward.is_reached:
            forward.is_reached, self._reached[forward] = True, None

    def _model_of(self, module: nn.Module) -> TrainedModel:
        """Describe a model once, and again if it has been sharded or parallelized since."""
        form = type(module), sum(map(tensors.is_sharded, module.parameters())) > 0
        known_form, model = self._models.get(module, (None, None))
        if model is not None and (known_form == form or model.is_wrapped):
            return model  # type: ignore[no-any-return]
        ready = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
        spread = Parallelism.of_module(module) if dist.is_initialized() else Parallelism()
        # With use_orig_params, FSDP1 gives a parameter another shape on each rank.
        sizes = [[] if wrappers.is_flattened(p) else list(p.shape) for p in ready]
        shapes = hashing.key_of(sizes, spread.wrapper, form[1])
        self._model_counts[shapes] += 1
        name = f"{shapes} {self._model_counts[shapes]}"
        model = TrainedModel(
            name, bool(spread.wrapper), [*spread.data_ranks], [*spread.model_ranks]
        )
        self._models[module] = form, model
        return model

    def _note_sharing(self, kind: str, ranks: tuple[int, ...], sent: list[Tensor]) -> None:
        """A draw that one rank hands to others, in place of their own, is meant to be shared."""
        if kind in ("broadcast", "scatter", "send", "recv") and not passes.is_in_backward():
            for draw, first in self._recent:
                if any(_carries(tensor, draw, first) for tensor in sent):
                    draw.shared_with.append(list(ranks))

    def _note_draw(self, drawn: Draw) -> None:
        """A single number is left out: ranks may well share it, as to skip the same layer."""
        tensor, numbers, state, is_like_another, *_ = drawn
        if tensor.numel() < 2 or self.loaders_at_work or passes.is_in_backward():
            return
        if not self.wants_samples() or is_initializing():
            return
        draw = RandomDraw(users_place(), list(tensor.shape), str(hashing.key_of(state)))
        self._recent.append((draw, numbers.detach().reshape(-1)[:_FIRST_NUMBERS].clone()))
        if self.forward is not None and len(self.forward.batch.draws) < _MOST_DRAWS:
            rows = {shape[0] for shape in self.forward.shapes}
            # One number for each layer or channel may be shared too; a mask for each row may not.
            if tensor.ndim > 1 or len(tensor) in rows or not rows:
                draw.is_certain = draw.is_in_model = True
                self.forward.batch.draws.append(draw)
        elif self._root is None:
            where = tensor.data_ptr(), not torch.is_grad_enabled()
            self._loose.append(_LooseDraw(draw, is_like_another, hashing.key_of(tensor), *where))


def _may_feed(loose: _LooseDraw, forward: Forward) -> bool:
    """Return whether this random tensor may be per-sample noise: it has a row for each sample."""
    if not forward.shapes or loose.draw.shape[0] != forward.shapes[0][0]:
        return False
    # Noise for the weights, or for their gradients, must be the same on all ranks.
    alike = [p for p in forward.module.parameters() if list(p.shape) == loose.draw.shape]
    own = {p.data_ptr() for p in alike if type(p) is nn.Parameter}
    is_for_weights = loose.address in own or loose.is_without_gradients
    return not (alike and is_for_weights and loose.key not in forward.input_keys)


def _as_fed(loose: _LooseDraw, forward: Forward) -> RandomDraw:
    draw = loose.draw
    is_like_input = loose.is_like_another and draw.shape in forward.shapes
    is_input = not loose.is_like_another and loose.key in forward.input_keys
    return replace(draw, is_certain=is_like_input or is_input)


def _carries(sent: Tensor, draw: RandomDraw, first: Tensor) -> bool:
    """Say whether a tensor holds a draw: scaled, cast or thresholded, or pickled among others."""
    if not passes.has_values(sent) or sent.is_complex() or first.is_complex():
        return False
    if sent.numel() == math.prod(draw.shape):
        values = sent.detach().reshape(-1)[: len(first)].tolist()
        if len(first) < _FEWEST_TO_ORDER:
            return values == first.to(sent.dtype).tolist()
        in_order = [value for _, value in sorted(zip(first.tolist(), values, strict=True))]
        is_varied = len(set(values)) > 1 and len(set(first.tolist())) > 1
        return is_varied and in_order in (sorted(values), sorted(values, reverse=True))
    is_telling = len(set(first.tolist())) > (1 if len(first) == _FIRST_NUMBERS else 2)
    if not is_telling or sent.nbytes > _MOST_SEARCHED_BYTES:
        return False
    wanted, whole = (bytes(tensors.as_bytes(t.detach().reshape(-1).cpu())) for t in (first, sent))
    return wanted in whole


def is_initializing() -> bool:
    """Say whether this thread is making a module's weights."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename == nn.init.__file__ or code.co_name == "reset_parameters":
            return True
        if code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
