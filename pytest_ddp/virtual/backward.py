"""One backward thread per replica.

Autograd has a thread for each GPU, but runs CPU work in its caller's. So each replica's graph
is cut loose at its inputs and parameters, and one node stands for all replicas in the outer
graph. That node's backward runs the replicas' own, side by side.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pytest_ddp.compat.data_parallel import replica_parameters

_START_TIMEOUT = 60.0


class _Replica:
    def __init__(self, module: nn.Module, inputs: Any) -> None:
        # Backward hooks hold their module weakly, so it has to be kept until they have run.
        self._module = module
        self._leaves: dict[int, Tensor] = {}
        self._in_backward = False
        #: The tensors of the outer graph that this replica reads.
        self.sources: list[Tensor] = []
        self.results: list[Tensor] = []
        for part in module.modules():
            for name, parameter in replica_parameters(part).items():
                if parameter.requires_grad:
                    setattr(part, name, self._cut(parameter))
        self.inputs = _map_differentiable(inputs, lambda tensor: self._cut(tensor).clone())

    def keep_result(self, tensor: Tensor) -> Tensor:
        self.results.append(tensor)
        return tensor

    def backward(self, grads: Sequence[Tensor | None], start: threading.Barrier) -> list[Any]:
        used = [(r, grad) for r, grad in zip(self.results, grads, strict=True) if grad is not None]
        start.wait(_START_TIMEOUT)
        self._in_backward = True
        if used:
            torch.autograd.backward([r for r, _ in used], [g for _, g in used], retain_graph=True)
        self._in_backward = False
        found = [leaf.grad for leaf in self._leaves.values()]
        for leaf in self._leaves.values():
            leaf.grad = None
        return found

    def _cut(self, source: Tensor) -> Tensor:
        if id(source) not in self._leaves:
            self.sources.append(source)
            self._leaves[id(source)] = leaf = source.detach().requires_grad_()
            leaf.register_post_accumulate_grad_hook(self._refuse_stray_gradient)
        return self._leaves[id(source)]

    def _refuse_stray_gradient(self, leaf: Tensor) -> None:
        if not self._in_backward:
            raise RuntimeError(
                "virtual_devices cannot pass on the gradient of a tensor that left a replica "
                "other than in its output; return it in a dict, a list or a tuple"
            )


class _Replicas(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicas: list[_Replica], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas = replicas
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for replica in replicas for result in replica.results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        remaining, start = iter(grads), threading.Barrier(len(ctx.replicas))
        with ThreadPoolExecutor(len(ctx.replicas), "virtual-device") as threads:
            passes = [
                threads.submit(replica.backward, [next(remaining) for _ in replica.results], start)
                for replica in ctx.replicas
            ]
        return None, *(grad for finished in passes for grad in finished.result())


def with_backward_threads(parallel_apply: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def apply(modules: Any, inputs: Any, kwargs: Any, devices: Any) -> list[Any]:
        if not torch.is_grad_enabled():
            return parallel_apply(modules, inputs, kwargs, devices)
        replicas = [_Replica(m, pair) for m, *pair in zip(modules, inputs, kwargs, strict=True)]
        inputs, kwargs = zip(*(replica.inputs for replica in replicas), strict=True)
        outputs = parallel_apply(modules, inputs, kwargs, devices)
        for replica, output in zip(replicas, outputs, strict=True):
            _map_differentiable(output, replica.keep_result)
        sources = [source for replica in replicas for source in replica.sources]
        joined = iter(_Replicas.apply(replicas, *sources) if sources else ())
        return [_map_differentiable(output, lambda own: next(joined, own)) for output in outputs]

    return apply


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
