"""Finding out how some parameters are distributed, so that a check names only what is in use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._compat.torch import wrappers as replicas
from pytest_ddp._state import tensors
from pytest_ddp._state.state_entries import state_entries


@dataclass(frozen=True)
class Parallelism:
    """What keeps a model's parameters in step between the ranks."""

    #: "DDP", "FSDP", "DeepSpeed", or empty.
    wrapper: str = ""
    #: The name of DDP's communication hook, if it has one.
    hook: str = ""
    tensor_parallel: bool = False
    #: The ranks over which the wrapper averages gradients, this one among them.
    data_ranks: tuple[int, ...] = ()
    #: The ranks that compute one batch together with this one, and this one.
    model_ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "Parallelism":
        """Describe the model that has these parameters. It scans the heap, so it is slow."""
        parameters = list(parameters)
        return cls._under(owners_of(parameters, *replicas.wrapper_classes()), parameters)

    @classmethod
    def of_module(cls, module: nn.Module) -> "Parallelism":
        """Describe a model that is a wrapper itself, or has its wrappers inside it."""
        kinds = tuple(replicas.wrapper_classes())
        owners = [part for part in module.modules() if isinstance(part, kinds)]
        # A loop may call the model that it has given to DeepSpeed, and not the engine.
        if not owners and (engine := replicas.deepspeed_engine_class()):
            owners = owners_of(module.parameters(), engine)
        return cls._under(owners, list(module.parameters()))

    @classmethod
    def _under(cls, owners: list[nn.Module], parameters: list[Tensor]) -> "Parallelism":
        ddp = [owner for owner in owners if isinstance(owner, DistributedDataParallel)]
        data_ranks = max(map(replicas.averaged_ranks, owners), key=len, default=[])
        sharing = {rank for p in parameters for rank in _model_ranks(p, data_ranks)}
        sharder = "DeepSpeed" if any(map(replicas.is_deepspeed_engine, owners)) else "FSDP"
        return cls(
            wrapper="DDP" if ddp else sharder if owners else "",
            hook=next(filter(None, map(replicas.communication_hook, ddp)), ""),
            tensor_parallel=len(sharing) > 1,
            data_ranks=tuple(data_ranks),
            model_ranks=tuple(sorted(sharing | {dist.get_rank()})),
        )

    def along(self, ranks: Iterable[int]) -> "Parallelism":
        """Keep only what is at work between these ranks."""
        if self.tensor_parallel and set(ranks) <= set(self.model_ranks):
            return Parallelism(tensor_parallel=True)
        return Parallelism(self.wrapper, self.hook, self.tensor_parallel and not self.wrapper)


def owners_of(parameters: Iterable[Tensor], *classes: type) -> list[nn.Module]:
    """Return the modules of these classes that hold any of the parameters."""
    ids = set(map(id, parameters))
    # One whose constructor has failed, or has not yet run, lacks these.
    modules = [module for module in replicas.live(*classes) if "_modules" in vars(module)]
    return [module for module in modules if not ids.isdisjoint(map(id, module.parameters()))]


def mesh_groups(tensor: Any) -> list[tuple[dist.ProcessGroup, bool]]:
    """Return the group of each mesh dimension of a DTensor, and whether it is replicated there."""
    if not tensors.is_sharded(tensor) or tensor.device_mesh.get_coordinate() is None:
        return []
    mesh, placements = tensor.device_mesh, tensor.placements
    dimensions = (number for number in range(mesh.ndim) if mesh.size(number) > 1)
    return [(mesh.get_group(number), placements[number].is_replicate()) for number in dimensions]


def _model_ranks(parameter: Tensor, data_ranks: list[int]) -> set[int]:
    """Return the ranks along the parameter's mesh dimensions that no wrapper averages over."""
    members = (set(dist.get_process_group_ranks(group)) for group, _ in mesh_groups(parameter))
    return set().union(*(ranks for ranks in members if not ranks <= set(data_ranks)))


def name_parameters(
    parameters: Sequence[Tensor], fallback: str = "<the optimizer's number {}>"
) -> dict[str, Tensor]:
    """Name each parameter as the largest module that holds it does. It scans the heap.

    One that no module holds is named by `fallback`, with its position filled in.
    """
    owners = sorted(owners_of(parameters, nn.Module), key=lambda one: -len(list(one.modules())))
    names: dict[int, str] = {}
    for owner in owners:
        if any(id(p) not in names for p in owner.parameters()):
            for entry in state_entries(owner, ["parameter"]):
                names.setdefault(id(entry.value), entry.name)
    named: dict[str, Tensor] = {}
    for number, parameter in enumerate(parameters):
        name = names.get(id(parameter), fallback.format(number))
        named[f"{name} (number {number})" if name in named else name] = parameter
    return named


def replicas_on_meshes(
    parameters: Mapping[str, Tensor], parallelism: Parallelism
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Yield each mesh dimension's ranks, with the parameters that they should share.

    Those are the DTensors that are replicated along it. Along a tensor-parallel dimension, so is
    any parameter that the plan left out. FSDP1's are shared where it does not shard them.
    """
    dimensions = {name: dict(mesh_groups(p)) for name, p in parameters.items()}
    for group in dict.fromkeys(group for own in dimensions.values() for group in own):
        others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
        is_tensor_parallel = others <= set(parallelism.model_ranks)
        replicated = {
            name: parameters[name]
            for name, own in dimensions.items()
            if own.get(
                group, is_tensor_parallel and others.isdisjoint(_mesh_ranks(parameters[name]))
            )
        }
        if replicated:
            yield dist.get_process_group_ranks(group), replicated
    flat = {name: p for name, p in parameters.items() if replicas.is_flattened(p)}
    wrappers = owners_of(flat.values(), *replicas.wrapper_classes()) if flat else []
    units = [wrapper for wrapper in wrappers if hasattr(wrapper, "sharding_strategy")]
    by_ranks: dict[tuple[int, ...], dict[str, Tensor]] = {}
    for name, parameter in flat.items():
        holders = (unit for unit in units if any(p is parameter for p in unit.parameters()))
        if (
            innermost := min(holders, key=lambda unit: len(list(unit.modules())), default=None)
        ) is not None:
            by_ranks.setdefault(tuple(replicas.flat_replica_ranks(innermost)), {})[name] = parameter
    yield from ((list(ranks), replicated) for ranks, replicated in by_ranks.items())


def _mesh_ranks(parameter: Tensor) -> list[int]:
    mesh = getattr(parameter, "device_mesh", None)
    return [] if mesh is None else list(mesh.mesh.flatten().tolist())
