"""The `virtual_devices` context manager, and copies between its devices."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.parallel import gather, parallel_apply

from pytest_ddp._common.arguments import require_count
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import data_parallel
from pytest_ddp._virtual_devices.backward import with_backward_check, with_backward_threads


@contextmanager
def virtual_devices(n: int) -> Iterator[None]:
    """Within this block `nn.DataParallel` sees `n` devices, all of them the CPU.

    torch's own scatter, replicate, parallel_apply and gather run, and each replica's backward
    pass has a thread of its own, as on GPUs. Wrap, call and run backward inside the block.
    """
    require_count("the number of virtual devices", n)
    apply, merge = (
        with_backward_threads(parallel_apply),
        with_backward_check(gather, _require_block),
    )
    with ExitStack() as stack:
        with notices.required("virtual_devices"):
            stack.enter_context(data_parallel.on_cpu(n, _Copies, apply, merge))
        yield


def _require_block() -> None:
    if not data_parallel.is_on_cpu():
        raise RuntimeError(
            "this output came from virtual devices that are gone; "
            "call backward inside the `with virtual_devices(...)` block"
        )


class _Copies:
    """What `torch.nn.parallel.comm` does, within one memory."""

    @staticmethod
    def broadcast_coalesced(
        tensors: Sequence[Tensor], devices: Sequence[int]
    ) -> list[list[Tensor]]:
        # The first device keeps the originals, so that its updates of buffers last.
        real = [_real(tensor) for tensor in tensors]
        return [real, *([tensor.detach().clone() for tensor in real] for _ in devices[1:])]

    @staticmethod
    def reduce_add_coalesced(inputs: Sequence[Sequence[Tensor]], destination: int) -> list[Tensor]:
        return [sum(copies[1:], copies[0]) for copies in zip(*inputs, strict=True)]

    @staticmethod
    def scatter(
        tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: None
    ) -> tuple[Tensor, ...]:
        chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
        return tuple(_real(chunk).clone() for chunk in chunks)

    @staticmethod
    def gather(tensors: Sequence[Tensor], dim: int, destination: object) -> Tensor:
        return _real(torch.cat(list(tensors), dim))


def _real(tensor: Tensor) -> Tensor:
    """torch's callers expect complex tensors back as pairs of reals."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
