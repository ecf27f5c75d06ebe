"""The launchers, each with its variables and the layouts that it can start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_ddp._common.arguments import require_choice
from pytest_ddp.strategies.launchers import slurm
from pytest_ddp.strategies.launchers.placement import Place
from pytest_ddp.strategies.launchers.slurm import Variables

# Loopback on every layout, so that code which acts on these reaches no other host.
_RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}


def _nothing(process: Place) -> Variables:
    return {}


def _torchrun(process: Place) -> Variables:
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


def _openmpi(process: Place) -> Variables:
    return {
        **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), process.rank),
        **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_UNIVERSE_SIZE"), process.world_size),
        "OMPI_COMM_WORLD_LOCAL_RANK": process.local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": process.local_size,
        # Despite its name, a position within the node.
        "OMPI_COMM_WORLD_NODE_RANK": process.local_rank,
        "OMPI_COMMAND": "python",
    }


def _hydra(process: Place) -> Variables:
    return {
        "PMI_RANK": process.rank,
        "PMI_SIZE": process.world_size,
        "MPI_LOCALRANKID": process.local_rank,
        "MPI_LOCALNRANKS": process.local_size,
    }


def _jsrun(process: Place) -> Variables:
    return {
        "JSM_NAMESPACE_RANK": process.rank,
        "JSM_NAMESPACE_SIZE": process.world_size,
        "JSM_NAMESPACE_LOCAL_RANK": process.local_rank,
        "JSM_NAMESPACE_LOCAL_SIZE": process.local_size,
        "LSB_JOBID": 1000,
    }


def _kubeflow(process: Place) -> Variables:
    return {**_RENDEZVOUS, "RANK": process.node_rank, "WORLD_SIZE": len(process.nodes)}


def _deepspeed(process: Place) -> Variables:
    return {
        **_RENDEZVOUS,
        "RANK": process.rank,
        "WORLD_SIZE": process.world_size,
        "LOCAL_RANK": process.local_rank,
        "LOCAL_SIZE": process.local_size,
        "CROSS_RANK": process.node_rank,
        "CROSS_SIZE": len(process.nodes),
    }


def _lightning_nodes(process: Place) -> Variables:
    """What the user exports for Lightning on each of several nodes."""
    exported = {**_RENDEZVOUS, "NODE_RANK": process.node_rank, "WORLD_SIZE": process.world_size}
    return exported if len(process.nodes) > 1 else {}


def _lightning(process: Place) -> Variables:
    return {
        **_RENDEZVOUS,
        "NODE_RANK": process.node_rank,
        "LOCAL_RANK": process.local_rank,
        "WORLD_SIZE": process.world_size,
    }


def _batch_tasks(process: Place) -> Variables:
    asked = {"SLURM_NTASKS_PER_NODE": process.local_size} if process.local_size > 1 else {}
    return {**slurm.batch_script(process.counts), **asked}


@dataclass(frozen=True)
class Shape:
    """A limit on the number of ranks on each node."""

    words: str
    allows: Callable[[tuple[int, ...]], bool]


ANY = Shape("any layout", lambda counts: True)
EVEN = Shape("the same number of ranks on every node", lambda counts: len(set(counts)) == 1)
ONE_NODE = Shape("one node", lambda counts: len(counts) == 1)
ONE_PER_NODE = Shape("one rank on each node", lambda counts: set(counts) == {1})
ONE_RANK = Shape("one rank", lambda counts: counts == (1,))


@dataclass(frozen=True)
class Launcher:
    summary: str
    #: What the innermost launcher sets.
    own: Callable[[Place], Variables]
    #: What the process inherits from around that launcher.
    outer: Callable[[Place], Variables] = _nothing
    starts: Shape = ANY
    #: Where the variables alone give every process its global rank.
    determined_on: Shape = ANY
    can_cycle: bool = False
    #: The first process of a node is the launcher itself.
    self_launching: bool = False


#: Simplest first: drawn values shrink towards the top.
LAUNCHERS = {
    "torchrun": Launcher("torchrun", _torchrun),
    "srun": Launcher("srun, one task per rank", slurm.srun, can_cycle=True),
    "openmpi": Launcher("Open MPI's mpirun", _openmpi, can_cycle=True),
    "hydra": Launcher("MPICH's mpiexec", _hydra, can_cycle=True),
    "jsrun": Launcher("LSF's jsrun", _jsrun),
    "deepspeed": Launcher("DeepSpeed's launcher", _deepspeed),
    "kubeflow": Launcher("a Kubeflow PyTorchJob", _kubeflow, starts=ONE_PER_NODE),
    "lightning": Launcher(
        "Lightning's own launcher",
        _lightning,
        _lightning_nodes,
        starts=EVEN,
        determined_on=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-lightning": Launcher(
        "a batch script in which Lightning starts its own children",
        _lightning,
        lambda process: slurm.batch_script_with_cpus(process.local_size),
        starts=ONE_NODE,
        self_launching=True,
    ),
    "sbatch-torchrun": Launcher(
        "torchrun in a batch script",
        _torchrun,
        lambda process: slurm.batch_script([1]),
        starts=ONE_NODE,
    ),
    "srun-torchrun": Launcher("torchrun under srun", _torchrun, slurm.srun_per_node),
    "sbatch-openmpi": Launcher(
        "Open MPI's mpirun in a batch script", _openmpi, slurm.under_mpirun, can_cycle=True
    ),
    "spawn": Launcher(
        "torch.multiprocessing.spawn", _nothing, starts=ONE_NODE, determined_on=ONE_RANK
    ),
    "sbatch-spawn": Launcher(
        "torch.multiprocessing.spawn in a batch script",
        _nothing,
        _batch_tasks,
        starts=ONE_NODE,
        determined_on=ONE_RANK,
    ),
    "kubeflow-spawn": Launcher(
        "torch.multiprocessing.spawn in each Kubeflow pod",
        _nothing,
        _kubeflow,
        starts=EVEN,
        determined_on=ONE_PER_NODE,
    ),
}


def select(launchers: str | Iterable[str] | None) -> list[str]:
    """The names that a `launchers=` argument stands for, in the catalog's order."""
    if launchers is None:
        return list(LAUNCHERS)
    is_list = isinstance(launchers, Iterable) and not isinstance(launchers, str)
    names = list(launchers) if is_list else [launchers]
    if not names:
        raise ValueError("launchers is empty; name at least one, or leave it out for all")
    for name in names:
        require_choice("a launcher", name, LAUNCHERS)
    return [name for name in LAUNCHERS if name in names]
