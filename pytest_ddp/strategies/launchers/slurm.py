"""Slurm's variables: those of a job, of its batch script, and of a step that srun starts."""

from collections.abc import Sequence
from itertools import groupby

from pytest_ddp.strategies.launchers.placement import Place, place

Variables = dict[str, object]


def srun(process: Place) -> Variables:
    """srun started this very process."""
    counts = process.counts
    return {
        **_job(counts),
        **_tasks(counts),
        **_step(counts, first_node=0),
        **_task(process, first_node=0),
        # Slurm sets it only on request, and no such request gives an uneven layout.
        **({"SLURM_NTASKS_PER_NODE": counts[0]} if len(set(counts)) == 1 else {}),
        **({"SLURM_DISTRIBUTION": "cyclic"} if process.cyclic else {}),
    }


def srun_per_node(process: Place) -> Variables:
    """srun started one task on each node, whose children inherit its variables."""
    return srun(place((1,) * len(process.nodes), cyclic=False)[process.node_rank])


def batch_script(counts: Sequence[int]) -> Variables:
    """The script is task 0 on the first node, whatever number of tasks the job asked for."""
    return {**_batch(counts), **_tasks(counts)}


def batch_script_with_cpus(cpus: int) -> Variables:
    """The job asked for CPUs and no number of tasks, so SLURM_NTASKS is not set."""
    return {**_batch([cpus]), "SLURM_CPUS_PER_TASK": cpus, "SLURM_TASKS_PER_NODE": 1}


def under_mpirun(process: Place) -> Variables:
    """mpirun stays in the batch script, and has srun start a daemon on each other node."""
    inherited = batch_script(process.counts)
    if process.node_rank == 0:
        return inherited
    daemons = (1,) * (len(process.nodes) - 1)
    daemon = place(daemons, cyclic=False)[process.node_rank - 1]
    return {**inherited, **_tasks(daemons), **_step(daemons, 1), **_task(daemon, 1)}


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
        **_task(place((1,), cyclic=False)[0], first_node=0),
        "SLURM_CPUS_ON_NODE": cpus[0],
        "SLURM_NODE_ALIASES": "(null)",
    }


def _tasks(counts: Sequence[int]) -> Variables:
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


def _task(task: Place, first_node: int) -> Variables:
    return {
        "SLURM_PROCID": task.rank,
        "SLURM_LOCALID": task.local_rank,
        "SLURM_NODEID": task.node_rank,
        "SLURM_GTIDS": ",".join(map(str, task.nodes[task.node_rank])),
        "SLURM_CPUS_ON_NODE": task.local_size,
        "SLURMD_NODENAME": _node_list(first_node + task.node_rank, 1),
    }


def _node_list(first: int, count: int) -> str:
    return f"node{first + 1:02}" if count == 1 else f"node[{first + 1:02}-{first + count:02}]"


def _compress(counts: Sequence[int]) -> str:
    """2, 2, 2, 1 as `2(x3),1`."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
