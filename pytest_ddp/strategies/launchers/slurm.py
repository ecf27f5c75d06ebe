"""The variables that Slurm sets: for a job, for its batch script, and for a step that srun starts.

Slurm calls a process a *task*. `counts` is always the number of tasks on each node.
"""

from collections.abc import Sequence
from itertools import groupby

from pytest_ddp.strategies.launchers.placement import ProcessPosition, positions_in
from pytest_ddp.strategies.launchers.variables import Variables


def srun(process: ProcessPosition) -> Variables:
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


def srun_per_node(process: ProcessPosition) -> Variables:
    """Return what a process inherits from its parent, the one task of srun's on its node."""
    return srun(positions_in((1,) * len(process.nodes), cyclic=False)[process.node_rank])


def batch_script(counts: Sequence[int]) -> Variables:
    """Return a batch script's variables. It is task 0, however many tasks the job asked for."""
    return {**_batch(counts), **_task_counts(counts)}


def batch_script_with_tasks(process: ProcessPosition) -> Variables:
    """Return the variables of a batch script whose job asked for a task for each rank."""
    asked = {"SLURM_NTASKS_PER_NODE": process.local_size} if process.local_size > 1 else {}
    return {**batch_script(process.placement), **asked}


def batch_script_with_cpus(cpus: int) -> Variables:
    """Return the variables of a batch script whose job asked only for CPUs: no SLURM_NTASKS."""
    return {**_batch([cpus]), "SLURM_CPUS_PER_TASK": cpus, "SLURM_TASKS_PER_NODE": 1}


def under_mpirun(process: ProcessPosition) -> Variables:
    """Return the Slurm variables that a process inherits from mpirun in a batch script.

    mpirun stays in the script on the first node, and has srun start a daemon on each other node.
    """
    inherited = batch_script(process.placement)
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
