"""Reading and writing tensors of any kind: sharded (DTensor), sparse, quantized or on a GPU."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Tell whether `tensor` is a DTensor.

    Importing that class is slow, and no instance can exist until someone else has imported it.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_copy(tensor: Tensor) -> Tensor:
    """Return a dense copy of this rank's shard, or of an unsharded tensor, on the CPU."""
    shard = _local_view(tensor)
    if shard.is_quantized:
        shard = shard.dequantize()
    if shard.layout != torch.strided:
        shard = shard.to_dense()
    return torch.empty(shard.shape, dtype=shard.dtype, device="cpu").copy_(shard)


def full_copy(tensor: Any) -> Tensor:
    """Return a dense copy of the whole tensor on the CPU. For a DTensor this is a collective."""
    return local_copy(tensor.detach().full_tensor() if _spans_ranks(tensor) else tensor)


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


def replica_group(tensor: Any) -> dist.ProcessGroup | None:
    """Return the group of ranks that hold the same shard of an FSDP2 parameter.

    It is None if no other rank holds that shard, or if the tensor is not sharded.
    """
    if (
        is_sharded(tensor)
        and tensor.placements[0].is_replicate()
        and tensor.device_mesh.size(0) > 1
    ):
        group: dist.ProcessGroup = tensor.device_mesh.get_group(0)
        return group
    return None


def dtype_and_shape(tensor: Tensor) -> str:
    """Describe a tensor as in `float32[2, 3]`."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local_view(tensor: Any) -> Tensor:
    """Return this rank's shard, detached but in the tensor's own memory."""
    view: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return view


def _spans_ranks(tensor: Any) -> bool:
    return is_sharded(tensor) and bool(tensor.device_mesh.size() > 1)
