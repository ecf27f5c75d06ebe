"""Choosing a backend and devices from the GPUs that there are."""

from dataclasses import dataclass

from pytest_ddp._config.settings import Options, Settings

#: The first NCCL that takes two ranks on one GPU, given NCCL_MULTI_RANK_GPU_ENABLE=1.
_SHARING_NCCL = (2, 30)


@dataclass(frozen=True)
class Inventory:
    """The GPUs that torch could use."""

    #: As CUDA_VISIBLE_DEVICES takes them: `GPU-<uuid>` or `MIG-<uuid>`.
    gpus: tuple[str, ...] = ()
    #: Empty if torch has no NCCL.
    nccl: tuple[int, ...] = ()
    #: Why there are none, if it is more than their absence.
    remark: str = ""

    def __str__(self) -> str:
        count = len(self.gpus)
        found = f"{count or 'no'} GPU{'' if count == 1 else 's'} found"
        return f"{found}: {self.remark}" if self.remark else found


@dataclass(frozen=True)
class Placement:
    backend: str
    #: How many GPUs the ranks use between them; 0 on the CPU.
    gpus: int
    #: For the header.
    reason: str
    #: Why the test cannot run here; empty if it can.
    obstacle: str = ""


def wants_cpu(settings: Settings, options: Options) -> bool:
    plain_gloo = settings.backend == "gloo" and settings.device == "auto" and not options.share_gpu
    return settings.device == "cpu" or plain_gloo


def place(settings: Settings, options: Options, inventory: Inventory) -> Placement:
    if wants_cpu(settings, options):
        return Placement("gloo", 0, "as asked")
    size, found = settings.world_size, str(inventory)
    gpus = min(size, len(inventory.gpus))
    if gpus < (1 if options.share_gpu else size):
        return _without_gpus(settings, options, inventory)
    found += ", shared" * (gpus < size)
    problem = _nccl_problem(inventory, shared=gpus < size)
    if settings.backend == "nccl" and problem:
        return Placement("nccl", gpus, found, f"{problem}; use the backend auto or gloo")
    if settings.backend == "gloo":
        return Placement("gloo", gpus, found)
    return (
        Placement("gloo", gpus, f"{found}; {problem}")
        if problem
        else Placement("nccl", gpus, found)
    )


def _without_gpus(settings: Settings, options: Options, inventory: Inventory) -> Placement:
    required = options.require_gpus and settings.backend == "auto"
    if not (required or settings.backend == "nccl" or settings.device == "cuda"):
        return Placement("gloo", 0, str(inventory))
    size = settings.world_size
    who = "NCCL" if settings.backend == "nccl" else "the test"
    need = "a GPU" if options.share_gpu or size == 1 else f"a GPU for each of {size} ranks"
    remedy = " (--ddp-share-gpu puts several ranks on one)" * bool(inventory.gpus)
    backend = "gloo" if settings.backend == "gloo" else "nccl"
    return Placement(backend, size, str(inventory), f"{who} needs {need}; {inventory}{remedy}")


def _nccl_problem(inventory: Inventory, *, shared: bool) -> str:
    if not inventory.nccl:
        return "this torch has no NCCL"
    if any(gpu.startswith("MIG-") for gpu in inventory.gpus):
        return "pytest-ddp does not run NCCL on MIG instances"
    if shared and inventory.nccl < _SHARING_NCCL:
        return f"NCCL {'.'.join(map(str, inventory.nccl))} cannot share a GPU, 2.30 can"
    return ""
