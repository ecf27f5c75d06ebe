"""The variables that each launcher sets for one process. Slurm's are in `slurm`."""

from pytest_ddp.strategies.launchers.placement import ProcessPosition

#: Environment variables, whose values are turned into text later.
Variables = dict[str, object]

#: The address is loopback even on several nodes, so that code which uses it reaches no other host.
_RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}


def nothing(process: ProcessPosition) -> Variables:
    """Return no variables, for a launcher that sets none or for the absence of an outer one."""
    return {}


def torchrun(process: ProcessPosition) -> Variables:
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


def openmpi(process: ProcessPosition) -> Variables:
    return {
        **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), process.rank),
        **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_UNIVERSE_SIZE"), process.world_size),
        "OMPI_COMM_WORLD_LOCAL_RANK": process.local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": process.local_size,
        # Despite its name, this is the process's position within its node.
        "OMPI_COMM_WORLD_NODE_RANK": process.local_rank,
        "OMPI_COMMAND": "python",
    }


def hydra(process: ProcessPosition) -> Variables:
    return {
        "PMI_RANK": process.rank,
        "PMI_SIZE": process.world_size,
        "MPI_LOCALRANKID": process.local_rank,
        "MPI_LOCALNRANKS": process.local_size,
    }


def jsrun(process: ProcessPosition) -> Variables:
    return {
        "JSM_NAMESPACE_RANK": process.rank,
        "JSM_NAMESPACE_SIZE": process.world_size,
        "JSM_NAMESPACE_LOCAL_RANK": process.local_rank,
        "JSM_NAMESPACE_LOCAL_SIZE": process.local_size,
        "LSB_JOBID": 1000,
    }


def kubeflow(process: ProcessPosition) -> Variables:
    """Return the variables of a PyTorchJob's pod. They count pods, not the processes in them."""
    return {**_RENDEZVOUS, "RANK": process.node_rank, "WORLD_SIZE": len(process.nodes)}


def deepspeed(process: ProcessPosition) -> Variables:
    return {
        **_RENDEZVOUS,
        "RANK": process.rank,
        "WORLD_SIZE": process.world_size,
        "LOCAL_RANK": process.local_rank,
        "LOCAL_SIZE": process.local_size,
        "CROSS_RANK": process.node_rank,
        "CROSS_SIZE": len(process.nodes),
    }


def exported_for_lightning(process: ProcessPosition) -> Variables:
    """Return what the user must export on each node when Lightning runs on several."""
    exported = {**_RENDEZVOUS, "NODE_RANK": process.node_rank, "WORLD_SIZE": process.world_size}
    return exported if len(process.nodes) > 1 else {}


def lightning(process: ProcessPosition) -> Variables:
    return {
        **_RENDEZVOUS,
        "NODE_RANK": process.node_rank,
        "LOCAL_RANK": process.local_rank,
        "WORLD_SIZE": process.world_size,
    }
