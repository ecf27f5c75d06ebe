"""Reading tensors of any kind, and putting the gap between two into numbers."""

import hashlib
import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class is slow, and needless if nobody has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part. It shares the tensor's memory."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def whole(tensor: Any) -> Tensor:
    """All parts, which for a DTensor is a collective."""
    spread = is_sharded(tensor) and tensor.device_mesh.size() > 1
    return plain(tensor.detach().full_tensor() if spread else tensor)


def assign(tensor: Any, values: Tensor) -> None:
    """Overwrite this rank's part of `tensor` with its part of `values`."""
    if is_sharded(tensor) and tensor.device_mesh.size() > 1:
        from torch.distributed.tensor import distribute_tensor

        layout = tensor.device_mesh, tensor.placements
        values = distribute_tensor(values, *layout, src_data_rank=None).to_local()
    local(tensor).copy_(values)


def shard_position(tensor: Any) -> tuple[int, ...] | None:
    """Equal on the ranks that hold the same part; None on a rank that holds none."""
    if not is_sharded(tensor):
        return ()
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    places = zip(coordinate, tensor.placements, strict=True)
    return tuple(index for index, placement in places if not placement.is_replicate())


def replica_group(tensor: Any) -> dist.ProcessGroup | None:
    """The ranks that hold the same part of an FSDP2 parameter, if there are several."""
    if (
        is_sharded(tensor)
        and tensor.placements[0].is_replicate()
        and tensor.device_mesh.size(0) > 1
    ):
        group: dist.ProcessGroup = tensor.device_mesh.get_group(0)
        return group
    return None


def plain(tensor: Tensor) -> Tensor:
    """A dense copy of this rank's part, on the CPU."""
    part = local(tensor)
    if part.is_quantized:
        part = part.dequantize()
    if part.layout != torch.strided:
        part = part.to_dense()
    return torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)


def digest(tensor: Tensor) -> str:
    """Of a tensor that `plain` returned."""
    data = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
    return hashlib.sha256(data).hexdigest()[:16]


def form(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def rms(tensor: Tensor) -> float:
    return float(widen(tensor).norm()) / math.sqrt(max(1, tensor.numel()))


def distance(one: Tensor, other: Tensor) -> Tensor:
    """By element. NaN is as good as NaN, and infinitely far from a number."""
    first, second = widen(one), widen(other)
    apart = (first - second).abs().nan_to_num(math.inf, math.inf)
    if not (one.is_floating_point() or one.is_complex()):
        return apart.maximum((one != other).double())  # Large integers round to one float.
    return apart.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


@dataclass(frozen=True)
class Gap:
    """Where two tensors of one shape are furthest apart."""

    size: float
    index: list[int]
    values: tuple[Any, Any]

    @classmethod
    def between(cls, one: Tensor, other: Tensor) -> "Gap":
        apart = distance(one, other)
        index = [int(i) for i in torch.unravel_index(apart.argmax(), apart.shape)]
        values = one[tuple(index)].item(), other[tuple(index)].item()
        return cls(float(apart.max()), index, values)

    def describe(self, first: str, second: str) -> str:
        """`first` and `second` say whose the values are, such as "on rank 0"."""
        one, other = (_number(value, exact=not self.index) for value in self.values)
        size = f"by {'up to ' * bool(self.index)}{self.size:.3g}: " * math.isfinite(self.size)
        place = f" at {self.index}" if self.index else ""
        return f"{size or 'in finiteness: '}{one} {first}, {other} {second}{place}"


def factor(values: Tensor, base: Tensor, tolerance: float) -> float | None:
    """The number that turns `base` into `values`, if there is one."""
    first, second = widen(values).reshape(-1), widen(base).reshape(-1)
    if not float(second.norm()) > 0:
        return None
    ratio = float((torch.vdot(second, first) / torch.vdot(second, second)).real)
    return ratio if (first - ratio * second).norm() <= tolerance * first.norm() else None


def _number(value: Any, *, exact: bool) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.{10 if exact else 6}g}"
    return str(value)
