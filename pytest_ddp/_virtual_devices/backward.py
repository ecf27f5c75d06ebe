"""One backward thread per replica.

Autograd has a thread for each GPU, but runs CPU work in its caller's. So each replica's graph
is cut loose at its inputs and parameters, and one node stands for all replicas in the outer
graph. That node's backward runs the replicas' own, side by side.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ddp._compat.torch.data_parallel import backward_keeps_graph

_START_TIMEOUT = 60.0

Grads = Sequence[Tensor | None]


class _Replica:
    """The graph of one device, from its `_leaves` to its `results`."""

    def __init__(self, module: nn.Module) -> None:
        # Backward hooks hold their module weakly, so it has to be kept until they have run.
        self._module = module
        self._in_backward = threading.Event()
        self._shares_graph = False
        self._leaves: list[Tensor] = []
        #: For each leaf, the tensor of the outer graph that it stands for.
        self.sources: list[Tensor] = []
        self.results: list[Tensor] = []

    def cut_loose(self, inputs: Any) -> Any:
        """Give the module leaves for parameters, and return the inputs to call it with."""
        leaves: dict[Tensor, Tensor] = {}

        def leaf(source: Tensor) -> Tensor:
            if source not in leaves:
                leaves[source] = self._cut(source)
            return leaves[source]

        # A replica holds its copies of the parameters as plain attributes.
        for part in self._module.modules():
            for name, value in list(vars(part).items()):
                if isinstance(value, Tensor) and value.requires_grad:
                    setattr(part, name, leaf(value))
        return _map_differentiable(inputs, lambda tensor: leaf(tensor).clone())

    def keep_result(self, tensor: Tensor) -> Tensor:
        self.results.append(tensor)
        return tensor

    def backward(self, grads: Grads, keep_graph: bool) -> Grads:
        # Not `autograd.grad`, which reentrant checkpoints refuse.
        self._in_backward.set()
        keep_graph = keep_graph or self._shares_graph
        try:
            torch.autograd.backward(*self._used(grads), retain_graph=keep_graph)
            return [leaf.grad for leaf in self._leaves]
        finally:
            self._in_backward.clear()
            for leaf in self._leaves:
                leaf.grad = None

    def differentiate(self, grads: Grads) -> tuple["_Replica", Grads]:
        """For `create_graph=True`: the gradients, and a replica that has them as its results."""
        self._shares_graph = True
        derived = copy.copy(self)
        derived._leaves, derived.sources, derived.results = [*self._leaves], [*self.sources], []
        results, used = self._used(_map_differentiable(grads, derived._cut))
        if not results or not self._leaves:
            return derived, [None] * len(self._leaves)
        found = torch.autograd.grad(
            results, self._leaves, used, create_graph=True, allow_unused=True
        )
        return derived, _map_differentiable(found, derived.keep_result)

    def _used(self, grads: Grads) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [(r, grad) for r, grad in zip(self.results, grads, strict=True) if grad is not None]
        return [result for result, _ in pairs], [grad for _, grad in pairs]

    def _cut(self, source: Tensor) -> Tensor:
        leaf = source.detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(partial(_refuse_stray_gradient, self._in_backward))
        self.sources.append(source)
        self._leaves.append(leaf)
        return leaf


def _refuse_stray_gradient(in_backward: threading.Event, leaf: Tensor) -> None:
    if not in_backward.is_set():
        raise RuntimeError(
            "virtual_devices cannot pass on the gradient of a tensor that left a replica "
            "other than in its output; return it in a dict, a list or a tuple"
        )


class _Replicas(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicas: Sequence[_Replica], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas = replicas
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for replica in replicas for result in replica.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        remaining = iter(grads)
        shares = [(replica, [next(remaining) for _ in replica.results]) for replica in ctx.replicas]
        if torch.is_grad_enabled():
            passes = _side_by_side([partial(one.differentiate, own) for one, own in shares])
            found = _join(*zip(*passes, strict=True))
        else:
            keep = backward_keeps_graph()
            found = _side_by_side([partial(one.backward, own, keep) for one, own in shares])
        return None, *chain.from_iterable(found)


def _side_by_side(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    start = threading.Barrier(len(calls), timeout=_START_TIMEOUT)

    def run(call: Callable[[], Any]) -> Any:
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls), "virtual-device") as threads:
        return list(threads.map(run, calls))


def _join(replicas: Sequence[_Replica], outputs: Sequence[Any]) -> list[Any]:
    """`outputs`, which hold the replicas' results, as part of the outer graph."""
    sources = [source for replica in replicas for source in replica.sources]
    joined = iter(_Replicas.apply(replicas, *sources) if sources else ())
    return [_map_differentiable(output, lambda own: next(joined, own)) for output in outputs]


def with_backward_threads(parallel_apply: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def apply(modules: Any, inputs: Any, kwargs: Any, devices: Any) -> list[Any]:
        if not torch.is_grad_enabled():
            return parallel_apply(modules, inputs, kwargs, devices)
        replicas = [_Replica(module) for module in modules]
        calls = [one.cut_loose(call) for one, *call in zip(replicas, inputs, kwargs, strict=True)]
        outputs = parallel_apply(modules, *zip(*calls, strict=True), devices)
        for replica, output in zip(replicas, outputs, strict=True):
            _map_differentiable(output, replica.keep_result)
        return _join(replicas, outputs)

    return apply


def with_backward_check(
    gather: Callable[..., Any], check: Callable[[], None]
) -> Callable[..., Any]:
    """`gather`, with `check()` as the first step of a backward pass through its result."""

    def add_check(tensor: Tensor) -> Tensor:
        tensor.register_hook(lambda grad: check())
        return tensor

    return lambda *args, **kwargs: _map_differentiable(gather(*args, **kwargs), add_check)


def _map_differentiable(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """`value` with its tensors that need gradients converted. Containers keep their types."""
    if isinstance(value, Tensor):
        return convert(value) if value.requires_grad else value
    if not isinstance(value, dict | list | tuple):
        return value
    old = dict(value.items() if isinstance(value, dict) else enumerate(value))
    new = {key: _map_differentiable(child, convert) for key, child in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(new.values())
    rebuilt = copy.copy(value)
    for key, child in new.items():
        rebuilt[key] = child
    return rebuilt
