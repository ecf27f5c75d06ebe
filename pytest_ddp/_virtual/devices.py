"""The `virtual_devices` context manager, and the copying of tensors between its devices."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.parallel import gather, parallel_apply

from pytest_ddp._common.arguments import require_count
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import data_parallel
from pytest_ddp._virtual.backward import with_backward_check, with_backward_threads


@contextmanager
def virtual_devices(n: int) -> Iterator[None]:
    """Make `nn.DataParallel` see `n` devices within this block, all of them the CPU.

    torch's own scatter, replicate, parallel_apply and gather run, and each replica's backward
    pass has a thread of its own, as on GPUs. Wrap, call and run backward inside the block.
    """
    require_count("the number of virtual devices", n)
    threaded_apply = with_backward_threads(parallel_apply)
    checked_gather = with_backward_check(gather, _require_inside_block)
    with ExitStack() as stack:
        with notices.required("virtual_devices"):
            stack.enter_context(data_parallel.on_cpu(n, _CpuComm, threaded_apply, checked_gather))
        yield


def _require_inside_block() -> None:
    if not data_parallel.is_on_cpu():
        raise RuntimeError(
            "this output came from virtual devices that are gone; "
            "call backward inside the `with virtual_devices(...)` block"
        )


class _CpuComm:
    """Replaces the module `torch.nn.parallel.comm`: a copy to a device is a clone on the CPU."""

    @staticmethod
    def broadcast_coalesced(
        tensors: Sequence[Tensor], devices: Sequence[int]
    ) -> list[list[Tensor]]:
        # The first device keeps the originals, so that its updates of buffers last.
        real = [_as_real(tensor) for tensor in tensors]
        return [real, *([tensor.detach().clone() for tensor in real] for _ in devices[1:])]

    @staticmethod
    def reduce_add_coalesced(
        inputs: Sequence[Sequence[Tensor]], destination: int
    ) -> tuple[Tensor, ...]:
        return tuple(sum(copies[1:], copies[0]) for copies in zip(*inputs, strict=True))

    @staticmethod
    def scatter(
        tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: None
    ) -> tuple[Tensor, ...]:
        chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
        return tuple(_as_real(chunk).clone() for chunk in chunks)

    @staticmethod
    def gather(tensors: Sequence[Tensor], dim: int, destination: object) -> Tensor:
        return _as_real(torch.cat(list(tensors), dim))


def _as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of reals, as `comm` does: its callers convert them back."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
