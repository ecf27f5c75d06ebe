"""How FSDP1 and DeepSpeed's ZeRO lay a model's parameters out in flat partitions.

Their optimizers update one-dimensional tensors, each with runs of elements from several parameters.
Neither library is imported here: a job that uses one has imported it.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._compat.torch import wrappers
from pytest_ddp._compat.torch.groups import live_groups

#: Part of the path of the files in which DeepSpeed gathers parameters and reduces gradients.
ZERO_CODE = "/deepspeed/runtime/zero/"


class Span(NamedTuple):
    """The elements of one parameter that are in a partition. There may be none."""

    name: str
    whole_shape: tuple[int, ...]
    #: Where they begin in the flattened parameter and in the partition, and how many they are.
    start: int
    at: int
    length: int


class Partition(NamedTuple):
    """A tensor that holds this rank's share of some parameters."""

    tensor: Tensor
    spans: list[Span]
    #: The model's own objects for those parameters.
    parameters: list[Tensor]
    #: The ranks that hold their other parts, or replicas; this one among them.
    ranks: list[int]
    #: Each of those ranks also has the whole parameters between steps, as in ZeRO 1 and 2.
    is_gathered: bool = False
    #: The optimizer that updates it, if only DeepSpeed knows that between steps.
    optimizer: Any = None


def find_all(modules: Iterable[nn.Module] | None = None) -> list[Partition]:
    """List the partitions of these modules, or else of all that exist. That scans the heap."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if not (kinds := tuple(filter(None, (fsdp, wrappers.deepspeed_engine_class())))):
        return []
    owners = wrappers.live(*kinds) if modules is None else modules
    ready = [owner for owner in owners if isinstance(owner, kinds) and "_modules" in vars(owner)]
    units = [owner for owner in ready if fsdp and isinstance(owner, fsdp)]
    engines = [owner for owner in ready if owner not in units]
    return [*_of_fsdp(units), *(found for engine in engines for found in _of_deepspeed(engine))]


def is_partitioned(parameter: Tensor) -> bool:
    """Say whether a model's parameter has the shape of a rank's share, or none, between steps."""
    return wrappers.is_flattened(parameter) or hasattr(parameter, "ds_tensor")


def _of_fsdp(units: list[Any]) -> Iterator[Partition]:
    paths: dict[nn.Module, str] = {}
    for unit in sorted(units, key=lambda unit: -len(list(unit.modules()))):
        if unit not in paths:
            paths |= {module: path for path, module in unit.named_modules()}
    for unit in (unit for unit in units if vars(unit).get("_handle") is not None):
        flat, ranks, spans = unit._handle.flat_param, wrappers.averaged_ranks(unit), []
        layout = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for info, shape, share in layout:
            path = f"{paths.get(info.module, info.module_name)}.{info.param_name}"
            name = wrappers.without_wrapper_names(path).lstrip(".")
            place = share.intra_param_start_idx, share.offset_in_shard, share.numel_in_shard
            spans.append(Span(name, tuple(shape), *(number or 0 for number in place)))
        if flat._params is None:
            yield Partition(flat, spans, [flat], ranks)
        else:  # With use_orig_params, each parameter is a view of its own span.
            for parameter, span in zip(flat._params, spans, strict=True):
                yield Partition(parameter, [span._replace(at=0)], [parameter], ranks)


def _of_deepspeed(engine: Any) -> Iterator[Partition]:
    zero = vars(engine).get("optimizer")
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        yield from _of_stage_3(zero, _names(engine.module))
    elif hasattr(zero, "single_partition_of_fp32_groups"):
        groups = zero.single_partition_of_fp32_groups, zero.bit16_groups, zero.bit16_groups_flat
        yield from _of_gathered(zero, _names(engine.module), *groups)
    elif hasattr(zero, "fp32_groups_flat_partition"):  # bfloat16, with gradients summed in float32.
        groups = zero.fp32_groups_flat_partition, zero.bf16_groups, zero.bf16_groups_flat
        yield from _of_gathered(zero, _names(engine.module), *groups)


def _of_gathered(zero: Any, names: dict[int, str], *groups: Any) -> Iterator[Partition]:
    """A group's parameters are views of one flat tensor, of which each rank updates a part."""
    for tensor, parameters, flat, group in zip(*groups, zero.real_dp_process_group, strict=False):
        first, spans = group.rank() * len(tensor), []
        for number, parameter in enumerate(parameters):
            begins = parameter.storage_offset() - flat.storage_offset()
            low, high = max(begins, first), min(begins + parameter.numel(), first + len(tensor))
            name = names.get(id(parameter), f"number {number} of its group")
            shape = tuple(parameter.shape)
            spans.append(Span(name, shape, low - begins, low - first, max(0, high - low)))
        yield Partition(tensor, spans, list(parameters), _ranks(group), True, zero.optimizer)


def _of_stage_3(zero: Any, names: dict[int, str]) -> Iterator[Partition]:
    """Each parameter is cut into equal parts, of which the last are padded."""
    for tensor, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        group, at, spans = zero.dp_process_group, 0, []
        for number, parameter in enumerate(parameters):
            size, shape = parameter.ds_tensor.ds_numel, tuple(parameter.ds_shape)
            group = parameter.ds_process_group or group
            start = group.rank() * size
            name = names.get(id(parameter), f"number {number} of its group")
            spans.append(Span(name, shape, start, at, max(0, min(size, math.prod(shape) - start))))
            at += size
        yield Partition(tensor, spans, list(parameters), _ranks(group), False, zero.optimizer)


def _names(model: nn.Module) -> dict[int, str]:
    return {id(p): wrappers.without_wrapper_names(name) for name, p in model.named_parameters()}


def _ranks(group: dist.ProcessGroup) -> list[int]:
    """A job may have destroyed its groups by the time that its last weights are read."""
    return sorted(dist.get_process_group_ranks(group)) if group in live_groups() else []
