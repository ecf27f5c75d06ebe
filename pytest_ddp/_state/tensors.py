"""Reading and writing tensors of any kind: sharded (DTensor), sparse, quantized or on a GPU."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

#: How many elements of a large tensor are worked on at a time.
CHUNK = 1 << 16


def is_sharded(tensor: object) -> bool:
    """Tell whether `tensor` is a DTensor.

    Importing that class is slow, and no instance can exist until someone else has imported it.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def dense_view(tensor: Tensor) -> Tensor:
    """Return this rank's shard, or an unsharded tensor, as a dense one; a view if it is dense."""
    shard = _local_view(tensor)
    if shard.is_quantized:
        shard = shard.dequantize()
    return shard if shard.layout == torch.strided else shard.to_dense()


def local_copy(tensor: Tensor) -> Tensor:
    """Return a dense copy of this rank's shard, or of an unsharded tensor, on the CPU."""
    shard = dense_view(tensor)
    return torch.empty(shard.shape, dtype=shard.dtype, device="cpu").copy_(shard)


def whole(tensor: Any) -> Tensor:
    """Return all of the tensor. For a DTensor this is a collective, and gives a copy."""
    return dense_view(tensor.detach().full_tensor() if _spans_ranks(tensor) else tensor)


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the elements of this rank's shard in order, in flat pieces on the CPU.

    The pieces of a contiguous tensor on the CPU are views of it.
    """
    flat = dense_view(tensor).reshape(-1)
    for start in range(0, flat.numel(), CHUNK):
        yield flat[start : start + CHUNK].cpu().resolve_conj().resolve_neg()


def as_bytes(chunk: Tensor) -> memoryview:
    """Return the memory of one of the `chunks`."""
    packed = chunk if chunk.stride() == (1,) else chunk.clone(memory_format=torch.contiguous_format)
    data: memoryview = packed.view(torch.uint8).numpy().data
    return data


def assign(tensor: Any, values: Tensor) -> None:
    """Overwrite this rank's shard of `tensor` with the same shard of the whole tensor `values`."""
    if _spans_ranks(tensor):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = tensor.device_mesh, tensor.placements
        values = distribute_tensor(values, mesh, placements, src_data_rank=None).to_local()
    _local_view(tensor).copy_(values)


def shard_position(tensor: Any) -> tuple[int, ...] | None:
    """Identify this rank's shard by a value that is equal on all ranks that hold the same shard.

    It is () for what is not sharded, and None on a rank outside the tensor's device mesh.
    """
    if not is_sharded(tensor):
        return ()
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    dimensions = zip(coordinate, tensor.placements, strict=True)
    return tuple(index for index, placement in dimensions if not placement.is_replicate())


def dtype_and_shape(tensor: Tensor) -> str:
    """Describe a tensor as in `float32[2, 3]`."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local_view(tensor: Any) -> Tensor:
    """Return this rank's shard, detached but in the tensor's own memory."""
    view: Any = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    # The result of a functional collective must be waited for.
    ready: Tensor = view.wait() if type(view).__name__ == "AsyncCollectiveTensor" else view
    return ready


def _spans_ranks(tensor: Any) -> bool:
    return is_sharded(tensor) and bool(tensor.device_mesh.size() > 1)
