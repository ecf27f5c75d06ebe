"""Deciding which of an optimizer's parameters should be equal on which ranks, outside DDP."""

from collections.abc import Iterator, Mapping, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from pytest_ddp._probe.parallelism import Parallelism, mesh_groups, owners_of
from pytest_ddp._state.state_entries import state_entries


def name_parameters(parameters: Sequence[Tensor], fallback: str) -> dict[str, Tensor]:
    """Name each parameter as the largest module that holds it does. It scans the heap.

    One that no module holds is named by `fallback`, with its position filled in.
    """
    owners = sorted(owners_of(parameters, nn.Module), key=lambda one: -len(list(one.modules())))
    names: dict[int, str] = {}
    for owner in owners:
        if any(id(one) not in names for one in owner.parameters()):
            for entry in state_entries(owner, ["parameter"]):
                names.setdefault(id(entry.value), entry.name)
    named: dict[str, Tensor] = {}
    for number, one in enumerate(parameters):
        name = names.get(id(one), fallback.format(number))
        named[f"{name} (number {number})" if name in named else name] = one
    return named


def replicas_on_meshes(
    parameters: Mapping[str, Tensor], parallelism: Parallelism
) -> Iterator[tuple[dist.ProcessGroup, dict[str, Tensor]]]:
    """Yield each mesh dimension's group, with the parameters that its members should share.

    Those are the DTensors that are replicated along it. Along a tensor-parallel dimension, so is
    any parameter that the plan left out.
    """
    dimensions = {name: dict(mesh_groups(one)) for name, one in parameters.items()}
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
            yield group, replicated


def _mesh_ranks(parameter: Tensor) -> list[int]:
    mesh = getattr(parameter, "device_mesh", None)
    return [] if mesh is None else list(mesh.mesh.flatten().tolist())
