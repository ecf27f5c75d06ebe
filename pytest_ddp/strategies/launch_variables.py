"""The variables that each launcher gives its processes, and `LAUNCHERS`, the table of launchers.

A *placement* says how many ranks run on each node. Slurm calls a process a *task*, and in its
functions `counts` is the number of tasks on each node.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pytest_ddp._common.arguments import require_choice

#: The number of ranks on each node.
RanksPerNode = tuple[int, ...]
#: Environment variables, whose values are turned into text later.
Variables = dict[str, object]
#: The address is loopback even on several nodes, so that code which uses it reaches no other host.
_RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}


@dataclass(frozen=True)
class PlacementRule:
    """A condition on placements, such as a launcher's need for equally full nodes."""

    #: The words that follow "needs" in an error message.
    description: str
    allows: Callable[[RanksPerNode], bool]


ANY = PlacementRule("any placement", lambda placement: True)
EVEN = PlacementRule(
    "the same number of ranks on every node", lambda placement: len(set(placement)) == 1
)
ONE_NODE = PlacementRule("one node", lambda placement: len(placement) == 1)
ONE_PER_NODE = PlacementRule("one rank on each node", lambda placement: set(placement) == {1})
ONE_RANK = PlacementRule("one rank", lambda placement: placement == (1,))


@dataclass(frozen=True)
class ProcessPosition:
    """Where one process is in a launch."""

    rank: int
    local_rank: int
    node_rank: int
    #: The global ranks on each node of the launch.
    nodes: tuple[tuple[int, ...], ...]
    #: Whether ranks were dealt to the nodes in turn, rather than filling one node after another.
    cyclic: bool

    @property
    def placement(self) -> RanksPerNode:
        return tuple(len(node) for node in self.nodes)

    @property
    def world_size(self) -> int:
        return sum(self.placement)

    @property
    def local_size(self) -> int:
        return len(self.nodes[self.node_rank])


def positions_in(placement: RanksPerNode, *, cyclic: bool) -> list[ProcessPosition]:
    """Return the position of each rank, in order. A cyclic launch skips the nodes that are full."""
    slots = [(node, local) for node, count in enumerate(placement) for local in range(count)]
    if cyclic:
        slots.sort(key=lambda slot: (slot[1], slot[0]))
    nodes = tuple(
        tuple(rank for rank, (home, _) in enumerate(slots) if home == node)
        for node in range(len(placement))
    )
    return [
        ProcessPosition(rank, local, node, nodes, cyclic)
        for rank, (node, local) in enumerate(slots)
    ]


def all_placements(world_size: int, nodes: int) -> Iterator[RanksPerNode]:
    """Yield every way to put `world_size` ranks on `nodes` nodes, leaving none empty."""
    if nodes == 1:
        yield (world_size,)
        return
    for first in range(world_size - nodes + 1, 0, -1):
        yield from ((first, *rest) for rest in all_placements(world_size - first, nodes - 1))


def balanced_placement(world_size: int, nodes: int) -> RanksPerNode:
    """Spread the ranks as evenly as possible. Each of the first nodes takes one of the rest."""
    each, remainder = divmod(world_size, nodes)
    return tuple(each + 1 if node < remainder else each for node in range(nodes))


def _nothing(process: ProcessPosition) -> Variables:
    """Return no variables, for a launcher that sets none or for the absence of an outer one."""
    return {}


def _torchrun(process: ProcessPosition) -> Variables:
    return {
        **_RENDEZVOUS,
        **dict.fromkeys(("RANK", "ROLE_RANK"), process.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), process.world_size),
        **({"OMP_NUM_THREADS": 1} if process.local_size > 1 else {}),
        "LOCAL_RANK": process.local_rank,
        "LOCAL_WORLD_SIZE": process.local_size,
        "GROUP_RANK": process.node_rank,
        "GROUP_WORLD_SIZE": len(process.nodes),
        "ROLE_NAME": "default",
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


def _openmpi(process: ProcessPosition) -> Variables:
    return {
        **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), process.rank),
        **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_UNIVERSE_SIZE"), process.world_size),
        "OMPI_COMM_WORLD_LOCAL_RANK": process.local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": process.local_size,
        # Despite its name, this is the process's position within its node.
        "OMPI_COMM_WORLD_NODE_RANK": process.local_rank,
        "OMPI_COMMAND": "python",
    }


def _hydra(process: ProcessPosition) -> Variables:
    return {
        "PMI_RANK": process.rank,
        "PMI_SIZE": process.world_size,
        "MPI_LOCALRANKID": process.local_rank,
        "MPI_LOCALNRANKS": process.local_size,
    }


def _jsrun(process: ProcessPosition) -> Variables:
    return {
        "JSM_NAMESPACE_RANK": process.rank,
        "JSM_NAMESPACE_SIZE": process.world_size,
        "JSM_NAMESPACE_LOCAL_RANK": process.local_rank,
        "JSM_NAMESPACE_LOCAL_SIZE": process.local_size,
        "LSB_JOBID": 1000,
    }


def _kubeflow(process: ProcessPosition) -> Variables:
    """Return the variables of a PyTorchJob's pod. They count pods, not the processes in them."""
    return {**_RENDEZVOUS, "RANK": process.node_rank, "WORLD_SIZE": len(process.nodes)}


def _deepspeed(process: ProcessPosition) -> Variables:
    return {
        **_RENDEZVOUS,
        "RANK": process.rank,
        "WORLD_SIZE": process.world_size,
        "LOCAL_RANK": process.local_rank,
        "LOCAL_SIZE": process.local_size,
        "CROSS_RANK": process.node_rank,
        "CROSS_SIZE": len(process.nodes),
    }


def _exported_for_lightning(process: ProcessPosition) -> Variables:
    """Return what the user must export on each node when Lightning runs on several."""
    exported = {**_RENDEZVOUS, "NODE_RANK": process.node_rank, "WORLD_SIZE": process.world_size}
    return exported if len(process.nodes) > 1 else {}


def _lightning(process: ProcessPosition) -> Variables:
    return {
        **_RENDEZVOUS,
        "NODE_RANK": process.node_rank,
        "LOCAL_RANK": process.local_rank,
        "WORLD_SIZE": process.world_size,
    }


def _srun(process: ProcessPosition) -> Variables:
    """Return the variables of a process that srun started itself."""
    counts = process.placement
    return {
        **_job(counts),
        **_task_counts(counts),
        **_step(counts, first_node=0),
        **_task(process, first_node=0),
        # Slurm sets this only for --ntasks-per-node, which cannot give an uneven placement.
        **({"SLURM_NTASKS_PER_NODE": counts[0]} if len(set(counts)) == 1 else {}),
        **({"SLURM_DISTRIBUTION": "cyclic"} if process.cyclic else {}),
    }


def _srun_per_node(process: ProcessPosition) -> Variables:
    """Return what a process inherits from its parent, the one task of srun's on its node."""
    return _srun(positions_in((1,) * len(process.nodes), cyclic=False)[process.node_rank])


def _batch_script(counts: Sequence[int]) -> Variables:
    """Return a batch script's variables. It is task 0, however many tasks the job asked for."""
    return {**_batch(counts), **_task_counts(counts)}


def _batch_script_with_tasks(process: ProcessPosition) -> Variables:
    """Return the variables of a batch script whose job asked for a task for each rank."""
    asked = {"SLURM_NTASKS_PER_NODE": process.local_size} if process.local_size > 1 else {}
    return {**_batch_script(process.placement), **asked}


def _batch_script_with_cpus(cpus: int) -> Variables:
    """Return the variables of a batch script whose job asked only for CPUs: no SLURM_NTASKS."""
    return {**_batch([cpus]), "SLURM_CPUS_PER_TASK": cpus, "SLURM_TASKS_PER_NODE": 1}


def _under_mpirun(process: ProcessPosition) -> Variables:
    """Return the Slurm variables that a process inherits from mpirun in a batch script.

    mpirun stays in the script on the first node, and has srun start a daemon on each other node.
    """
    inherited = _batch_script(process.placement)
    if process.node_rank == 0:
        return inherited
    daemons = (1,) * (len(process.nodes) - 1)
    daemon = positions_in(daemons, cyclic=False)[process.node_rank - 1]
    return {
        **inherited,
        **_task_counts(daemons),
        **_step(daemons, first_node=1),
        **_task(daemon, first_node=1),
    }


def _job(cpus: Sequence[int]) -> Variables:
    return {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), 1000),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), _node_list(0, len(cpus))),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(cpus)),
        "SLURM_CLUSTER_NAME": "cluster",
        "SLURM_JOB_CPUS_PER_NODE": _compress(cpus),
        "SLURM_JOB_NAME": "train",
        "SLURM_JOB_PARTITION": "main",
    }


def _batch(cpus: Sequence[int]) -> Variables:
    return {
        **_job(cpus),
        **_task(positions_in((1,), cyclic=False)[0], first_node=0),
        "SLURM_CPUS_ON_NODE": cpus[0],
        "SLURM_NODE_ALIASES": "(null)",
    }


def _task_counts(counts: Sequence[int]) -> Variables:
    return {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(counts)),
        "SLURM_TASKS_PER_NODE": _compress(counts),
    }


def _step(counts: Sequence[int], first_node: int) -> Variables:
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), 0),
        **dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), "127.0.0.1"),
        "SLURM_STEP_NODELIST": _node_list(first_node, len(counts)),
        "SLURM_STEP_NUM_NODES": len(counts),
        "SLURM_STEP_NUM_TASKS": sum(counts),
        "SLURM_STEP_TASKS_PER_NODE": _compress(counts),
    }


def _task(task: ProcessPosition, first_node: int) -> Variables:
    return {
        "SLURM_PROCID": task.rank,
        "SLURM_LOCALID": task.local_rank,
        "SLURM_NODEID": task.node_rank,
        "SLURM_GTIDS": ",".join(map(str, task.nodes[task.node_rank])),
        "SLURM_CPUS_ON_NODE": task.local_size,
        "SLURMD_NODENAME": _node_list(first_node + task.node_rank, 1),
    }


def _node_list(first: int, count: int) -> str:
    """Name `count` consecutive nodes in Slurm's notation, as in `node[01-03]`."""
    return f"node{first + 1:02}" if count == 1 else f"node[{first + 1:02}-{first + count:02}]"


def _compress(counts: Sequence[int]) -> str:
    """Write counts in Slurm's notation, in which 2, 2, 2, 1 is `2(x3),1`."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


@dataclass(frozen=True)
class LauncherSpec:
    """What is known about one launcher, or about one launcher nested in another."""

    #: How a report names it.
    summary: str
    #: The variables that the innermost launcher sets.
    own_variables: Callable[[ProcessPosition], Variables]
    #: The variables that the process inherits from around that launcher.
    inherited_variables: Callable[[ProcessPosition], Variables] = _nothing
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
    "torchrun": LauncherSpec("torchrun", _torchrun),
    "srun": LauncherSpec("srun, one task per rank", _srun, can_cycle=True),
    "openmpi": LauncherSpec("Open MPI's mpirun", _openmpi, can_cycle=True),
    "hydra": LauncherSpec("MPICH's mpiexec", _hydra, can_cycle=True),
    "jsrun": LauncherSpec("LSF's jsrun", _jsrun),
    "deepspeed": LauncherSpec("DeepSpeed's launcher", _deepspeed),
    "kubeflow": LauncherSpec("a Kubeflow PyTorchJob", _kubeflow, can_start=ONE_PER_NODE),
    "lightning": LauncherSpec(
        "Lightning's own launcher",
        _lightning,
        _exported_for_lightning,
        can_start=EVEN,
        determines_rank_on=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-lightning": LauncherSpec(
        "a batch script in which Lightning starts its own children",
        _lightning,
        lambda process: _batch_script_with_cpus(process.local_size),
        can_start=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-torchrun": LauncherSpec(
        "torchrun in a batch script",
        _torchrun,
        lambda process: _batch_script([1]),
        can_start=ONE_NODE,
    ),
    "srun-torchrun": LauncherSpec("torchrun under srun", _torchrun, _srun_per_node),
    "sbatch-openmpi": LauncherSpec(
        "Open MPI's mpirun in a batch script", _openmpi, _under_mpirun, can_cycle=True
    ),
    "spawn": LauncherSpec(
        "torch.multiprocessing.spawn",
        _nothing,
        can_start=ONE_NODE,
        determines_rank_on=ONE_RANK,
    ),
    "sbatch-spawn": LauncherSpec(
        "torch.multiprocessing.spawn in a batch script",
        _nothing,
        _batch_script_with_tasks,
        can_start=ONE_NODE,
        determines_rank_on=ONE_RANK,
    ),
    "kubeflow-spawn": LauncherSpec(
        "torch.multiprocessing.spawn in each Kubeflow pod",
        _nothing,
        _kubeflow,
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
