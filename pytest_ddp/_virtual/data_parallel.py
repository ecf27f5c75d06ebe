"""torch's own DataParallel on virtual GPUs, and under `virtual_devices` in any other process.

Both use the same copies between devices. `virtual_devices` also gives each replica a backward
thread of its own, as it has on GPUs. Autograd has a thread for each GPU, but runs CPU work in the
thread that called `backward`. So each replica's graph is detached from the outer graph at its
inputs and parameters, and one node stands for all replicas in the outer graph. That node's backward
runs the replicas' own, concurrently.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import gather, parallel_apply

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.containers import Children, children_of, map_leaves
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import cuda, data_parallel
from pytest_ddp._compat.torch.data_parallel import backward_keeps_graph

#: How many seconds the backward threads wait for each other to start.
_START_TIMEOUT = 60.0
Grads = Sequence[Tensor | None]


@contextmanager
def virtual_devices(n: int) -> Iterator[None]:
    """Make `nn.DataParallel` see `n` devices within this block, all of them the CPU.

    torch's own scatter, replicate, parallel_apply and gather run, and each replica's backward
    pass has a thread of its own, as on GPUs. Wrap, call and run backward inside the block.
    """
    require_count("the number of virtual devices", n)
    with ExitStack() as stack:
        with notices.required("virtual_devices"):
            comm = _Comm(lambda index: None)
            stack.enter_context(data_parallel.on_cpu(n, comm, _parallel_apply, _gather))
        yield


def install() -> None:
    """Give the virtual GPUs of this process their copies, for which torch has only CUDA code."""
    comm = _Comm(lambda index: torch.device("cpu" if index < 0 else f"cuda:{index}"))
    cuda.replace_copies(comm.broadcast_coalesced, comm.scatter, comm.gather)


class _Comm:
    """Does the work of `torch.nn.parallel.comm`. `device` says what the index of a GPU means."""

    def __init__(self, device: Callable[[int], torch.device | None]) -> None:
        self._device = device

    def broadcast_coalesced(
        self, tensors: Sequence[Tensor], devices: Sequence[int]
    ) -> list[list[Tensor]]:
        # The first device keeps the originals, so that its updates of buffers last.
        real = [_as_real(tensor) for tensor in tensors]
        return [real, *([self._copy(t.detach(), index) for t in real] for index in devices[1:])]

    def reduce_add_coalesced(
        self, inputs: Sequence[Sequence[Tensor]], destination: int
    ) -> tuple[Tensor, ...]:
        return tuple(sum(copies[1:], copies[0]) for copies in zip(*inputs, strict=True))

    def scatter(
        self, tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, _: Any
    ) -> tuple[Tensor, ...]:
        chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
        return tuple(map(self._copy, map(_as_real, chunks), devices))

    def gather(self, tensors: Sequence[Tensor], dim: int, destination: Any) -> Tensor:
        return _as_real(torch.cat([t.to(self._device(destination)) for t in tensors], dim))

    def _copy(self, tensor: Tensor, index: int) -> Tensor:
        return tensor.to(self._device(index), copy=True)


def _as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of reals, as `comm` does: its callers convert them back."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Replica:
    """The detached autograd graph of one replica, from its leaf tensors to its `results`."""

    def __init__(self, module: nn.Module) -> None:
        # torch's module backward hooks refer to their module weakly, so it must be kept alive here.
        self._module = module
        self._in_backward = threading.Event()
        #: Whether a graph from `create_graph=True` is built on this one, and so still needs it.
        self._shares_graph = False
        self._leaves: list[Tensor] = []
        #: For each leaf, the tensor of the outer graph that it stands for.
        self.sources: list[Tensor] = []
        #: The tensors in the replica's output that need gradients.
        self.results: list[Tensor] = []

    def detach_graph(self, inputs: Any) -> Any:
        """Replace the module's parameters by new leaves, and return `inputs` detached likewise."""
        leaves: dict[Tensor, Tensor] = {}

        def leaf_for(source: Tensor) -> Tensor:
            if source not in leaves:
                leaves[source] = self._new_leaf(source)
            return leaves[source]

        # torch's `replicate` stores the copies of the parameters as plain attributes.
        for submodule in self._module.modules():
            for name, value in list(vars(submodule).items()):
                if isinstance(value, Tensor) and value.requires_grad:
                    setattr(submodule, name, leaf_for(value))
        # The inputs are cloned, since a forward may change them in place, which a leaf forbids.
        return _map_differentiable(inputs, lambda tensor: leaf_for(tensor).clone())

    def add_result(self, tensor: Tensor) -> Tensor:
        self.results.append(tensor)
        return tensor

    def backward(self, grads: Grads, keep_graph: bool) -> Grads:
        """Return the gradient of each leaf, given that of each result."""
        self._in_backward.set()
        keep_graph = keep_graph or self._shares_graph
        try:
            # Not `autograd.grad`, which a reentrant `torch.utils.checkpoint` refuses.
            torch.autograd.backward(*self._results_with_grads(grads), retain_graph=keep_graph)
            return [leaf.grad for leaf in self._leaves]
        finally:
            self._in_backward.clear()
            for leaf in self._leaves:
                leaf.grad = None

    def backward_with_graph(self, grads: Grads) -> tuple["_Replica", Grads]:
        """Do `backward` for `create_graph=True`, so that the gradients can be differentiated too.

        It returns a replica that has the gradients as its results, and the gradients.
        """
        self._shares_graph = True
        derived = copy.copy(self)
        derived._leaves, derived.sources, derived.results = [*self._leaves], [*self.sources], []
        results, result_grads = self._results_with_grads(
            _map_differentiable(grads, derived._new_leaf)
        )
        if not results or not self._leaves:
            return derived, [None] * len(self._leaves)
        found = torch.autograd.grad(
            results, self._leaves, result_grads, create_graph=True, allow_unused=True
        )
        return derived, _map_differentiable(found, derived.add_result)

    def _results_with_grads(self, grads: Grads) -> tuple[list[Tensor], list[Tensor]]:
        """Return the results whose gradient is not None, and those gradients."""
        pairs = [(r, grad) for r, grad in zip(self.results, grads, strict=True) if grad is not None]
        return [result for result, _ in pairs], [grad for _, grad in pairs]

    def _new_leaf(self, source: Tensor) -> Tensor:
        leaf = source.detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(
            partial(_refuse_outside_backward, self._in_backward)
        )
        self.sources.append(source)
        self._leaves.append(leaf)
        return leaf


def _refuse_outside_backward(in_backward: threading.Event, leaf: Tensor) -> None:
    """Raise if a gradient reaches a leaf by another route than the replica's output.

    Nothing would pass that gradient on to the outer graph, so it would be lost silently.
    """
    if not in_backward.is_set():
        raise RuntimeError(
            "virtual_devices cannot pass on the gradient of a tensor that left a replica "
            "other than in its output; return it from forward, in a dict, a list or a tuple"
        )


class _Replicas(torch.autograd.Function):
    """The node that stands for all replicas in the outer graph."""

    @staticmethod
    def forward(ctx: Any, replicas: Sequence[_Replica], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas = replicas
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for replica in replicas for result in replica.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        remaining = iter(grads)
        pairs = [(replica, [next(remaining) for _ in replica.results]) for replica in ctx.replicas]
        # Autograd turns grad mode on during a backward pass only for `create_graph=True`.
        if torch.is_grad_enabled():
            passes = _run_concurrently([partial(r.backward_with_graph, own) for r, own in pairs])
            derived_replicas, leaf_grads = zip(*passes, strict=True)
            source_grads = _attach_to_outer_graph(derived_replicas, leaf_grads)
        else:
            keep = backward_keeps_graph()
            source_grads = _run_concurrently([partial(r.backward, own, keep) for r, own in pairs])
        return None, *chain.from_iterable(source_grads)


def _run_concurrently(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Start all calls together, each in a thread of its own, and return their results."""
    start = threading.Barrier(len(calls), timeout=_START_TIMEOUT)

    def run(call: Callable[[], Any]) -> Any:
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls), "virtual-device") as threads:
        return list(threads.map(run, calls))


def _attach_to_outer_graph(replicas: Sequence[_Replica], outputs: Sequence[Any]) -> list[Any]:
    """Return `outputs` with each replica's results replaced by tensors of the outer graph."""
    sources = [source for replica in replicas for source in replica.sources]
    attached = iter(_Replicas.apply(replicas, *sources) if sources else ())
    return [_map_differentiable(output, lambda own: next(attached, own)) for output in outputs]


def _parallel_apply(modules: Any, inputs: Any, kwargs: Any, devices: Any) -> list[Any]:
    """Call torch's `parallel_apply` so that each replica gets a backward thread of its own."""
    if not torch.is_grad_enabled():
        return parallel_apply(modules, inputs, kwargs, devices)
    replicas = [_Replica(module) for module in modules]
    arguments = [
        replica.detach_graph([own_inputs, own_kwargs])
        for replica, own_inputs, own_kwargs in zip(replicas, inputs, kwargs, strict=True)
    ]
    detached_inputs, detached_kwargs = zip(*arguments, strict=True)
    outputs = parallel_apply(modules, detached_inputs, detached_kwargs, devices)
    for replica, output in zip(replicas, outputs, strict=True):
        _map_differentiable(output, replica.add_result)
    return _attach_to_outer_graph(replicas, outputs)


def _gather(*args: Any, **kwargs: Any) -> Any:
    """Call torch's `gather`, and make a backward pass through its result fail after the block."""

    def guarded(tensor: Tensor) -> Tensor:
        tensor.register_hook(_require_inside_block)
        return tensor

    return _map_differentiable(gather(*args, **kwargs), guarded)


def _require_inside_block(grad: Tensor) -> None:
    if not data_parallel.is_on_cpu():
        raise RuntimeError(
            "this output came from virtual devices that are gone; "
            "call backward inside the `with virtual_devices(...)` block"
        )


def _map_differentiable(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with `convert` applied to each tensor in it that needs a gradient."""

    def convert_if_differentiable(item: Any) -> Any:
        return convert(item) if isinstance(item, Tensor) and item.requires_grad else item

    return map_leaves(value, convert_if_differentiable, _builtin_children, reuse_unchanged=True)


def _builtin_children(value: Any) -> Children:
    """Look only into dicts, lists and tuples, as torch's `scatter` does."""
    return children_of(value) if isinstance(value, dict | list | tuple) else None
