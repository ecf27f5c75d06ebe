"""The table of launchers, each with its variables and the placements that it can start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_ddp._common.arguments import require_choice
from pytest_ddp.strategies.launchers import slurm, variables
from pytest_ddp.strategies.launchers.placement import (
    ANY,
    EVEN,
    ONE_NODE,
    ONE_PER_NODE,
    ONE_RANK,
    PlacementRule,
    ProcessPosition,
)
from pytest_ddp.strategies.launchers.variables import Variables


@dataclass(frozen=True)
class LauncherSpec:
    """What is known about one launcher, or about one launcher nested in another."""

    #: The words by which a report refers to it.
    summary: str
    #: The variables that the innermost launcher sets.
    own_variables: Callable[[ProcessPosition], Variables]
    #: The variables that the process inherits from around that launcher.
    inherited_variables: Callable[[ProcessPosition], Variables] = variables.nothing
    #: The placements that it can start.
    can_start: PlacementRule = ANY
    #: The placements on which the variables alone give every process its global rank.
    determines_rank_on: PlacementRule = ANY
    #: Whether it can deal the ranks to the nodes in turn.
    can_cycle: bool = False
    #: Whether the first process of each node is the launcher itself.
    self_launching: bool = False


#: The simplest come first, because drawn values shrink towards the top.
LAUNCHERS = {
    "torchrun": LauncherSpec("torchrun", variables.torchrun),
    "srun": LauncherSpec("srun, one task per rank", slurm.srun, can_cycle=True),
    "openmpi": LauncherSpec("Open MPI's mpirun", variables.openmpi, can_cycle=True),
    "hydra": LauncherSpec("MPICH's mpiexec", variables.hydra, can_cycle=True),
    "jsrun": LauncherSpec("LSF's jsrun", variables.jsrun),
    "deepspeed": LauncherSpec("DeepSpeed's launcher", variables.deepspeed),
    "kubeflow": LauncherSpec("a Kubeflow PyTorchJob", variables.kubeflow, can_start=ONE_PER_NODE),
    "lightning": LauncherSpec(
        "Lightning's own launcher",
        variables.lightning,
        variables.exported_for_lightning,
        can_start=EVEN,
        determines_rank_on=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-lightning": LauncherSpec(
        "a batch script in which Lightning starts its own children",
        variables.lightning,
        lambda process: slurm.batch_script_with_cpus(process.local_size),
        can_start=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-torchrun": LauncherSpec(
        "torchrun in a batch script",
        variables.torchrun,
        lambda process: slurm.batch_script([1]),
        can_start=ONE_NODE,
    ),
    "srun-torchrun": LauncherSpec("torchrun under srun", variables.torchrun, slurm.srun_per_node),
    "sbatch-openmpi": LauncherSpec(
        "Open MPI's mpirun in a batch script", variables.openmpi, slurm.under_mpirun, can_cycle=True
    ),
    "spawn": LauncherSpec(
        "torch.multiprocessing.spawn",
        variables.nothing,
        can_start=ONE_NODE,
        determines_rank_on=ONE_RANK,
    ),
    "sbatch-spawn": LauncherSpec(
        "torch.multiprocessing.spawn in a batch script",
        variables.nothing,
        slurm.batch_script_with_tasks,
        can_start=ONE_NODE,
        determines_rank_on=ONE_RANK,
    ),
    "kubeflow-spawn": LauncherSpec(
        "torch.multiprocessing.spawn in each Kubeflow pod",
        variables.nothing,
        variables.kubeflow,
        can_start=EVEN,
        determines_rank_on=ONE_PER_NODE,
    ),
}


def select_launchers(launchers: str | Iterable[str] | None) -> list[str]:
    """Validate a `launchers=` argument, and return its names in the order of the table."""
    if launchers is None:
        return list(LAUNCHERS)
    is_list = isinstance(launchers, Iterable) and not isinstance(launchers, str)
    names = list(launchers) if is_list else [launchers]
    if not names:
        raise ValueError("launchers is empty; name at least one, or leave it out for all")
    for name in names:
        require_choice("a launcher", name, LAUNCHERS)
    return [name for name in LAUNCHERS if name in names]
