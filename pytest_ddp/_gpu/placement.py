"""Choosing a test's backend and devices from the GPUs that are available."""

from dataclasses import dataclass, replace

from pytest_ddp._config.settings import Options, Settings


@dataclass(frozen=True)
class Inventory:
    """The GPUs that torch could use."""

    #: Their ids, as CUDA_VISIBLE_DEVICES takes them: `GPU-<uuid>` or `MIG-<uuid>`.
    gpus: tuple[str, ...] = ()
    #: NCCL's version; empty if torch has no NCCL.
    nccl: tuple[int, ...] = ()
    #: Why no GPU can be used; empty if the machine simply has none.
    remark: str = ""

    def __str__(self) -> str:
        count = len(self.gpus)
        found = f"{count or 'no'} GPU{'' if count == 1 else 's'} found"
        return f"{found}: {self.remark}" if self.remark else found


@dataclass(frozen=True)
class Placement:
    """The backend and the number of GPUs that a test gets, or the reason why it cannot run."""

    backend: str
    #: How many real GPUs the ranks use between them; 0 on the CPU and on virtual GPUs.
    gpus: int
    #: Why this was chosen, for pytest's header.
    reason: str
    #: Why the test cannot run here; empty if it can.
    obstacle: str = ""


def wants_cpu(settings: Settings, options: Options) -> bool:
    """Return whether the settings ask for the CPU, whatever GPUs there are."""
    plain_gloo = settings.backend == "gloo" and settings.device == "auto" and not options.share_gpu
    return settings.device == "cpu" or plain_gloo


def place(settings: Settings, options: Options, inventory: Inventory) -> Placement:
    """Choose the backend and the number of GPUs for a test, as docs/gpus.md tabulates."""
    if settings.device == "virtual":
        return _place_on_virtual_gpus(settings, options)
    if ":" in settings.backend:
        return _place_compound(settings, options, inventory)
    if wants_cpu(settings, options):
        return Placement("gloo", 0, "as asked")
    size, found = settings.world_size, str(inventory)
    gpus = min(size, len(inventory.gpus))
    if gpus < (1 if options.share_gpu else size):
        return _place_with_too_few_gpus(settings, options, inventory)
    if gpus < size:
        found += ", shared"
    problem = _nccl_problem(inventory)
    if settings.backend == "nccl" and problem:
        return Placement("nccl", gpus, found, f"{problem}; use the backend auto or gloo")
    if settings.backend == "gloo":
        return Placement("gloo", gpus, found)
    if problem:
        return Placement("gloo", gpus, f"{found}; {problem}")
    return Placement("nccl", gpus, found)


def _place_on_virtual_gpus(settings: Settings, options: Options) -> Placement:
    backend = "nccl" if settings.backend == "auto" else settings.backend
    count, ranks = settings.layout.virtual_gpus, max(settings.layout.ranks_per_node)
    found = f"{count} on a node, computed on the CPU"
    if options.require_gpus:
        return Placement(
            backend, ranks, found, "the test asks for virtual GPUs, which are not real"
        )
    if count < ranks and not options.share_gpu:
        obstacle = (
            f"the test needs a GPU for each of {ranks} ranks on a node, and virtual_gpus is "
            f"{count} (--ddp-share-gpu puts several ranks on one)"
        )
        return Placement(backend, 0, found, obstacle)
    return Placement(backend, 0, found)


def _place_compound(settings: Settings, options: Options, inventory: Inventory) -> Placement:
    """Use all of a compound backend if the GPUs allow it, and else its part for the CPU, if any."""
    by_device = dict(part.split(":") for part in settings.backend.split(","))
    if "cuda" not in by_device or ("cpu" in by_device and settings.device == "cpu"):
        return Placement("cpu:gloo", 0, "as asked")
    on_gpus = place(replace(settings, backend=by_device["cuda"], device="cuda"), options, inventory)
    may_use_cpu = "cpu" in by_device and settings.device == "auto" and not options.require_gpus
    if on_gpus.obstacle and may_use_cpu:
        return Placement("cpu:gloo", 0, on_gpus.reason)
    return replace(on_gpus, backend=settings.backend)


def _place_with_too_few_gpus(
    settings: Settings, options: Options, inventory: Inventory
) -> Placement:
    """Fall back to Gloo on the CPU or, if the test must have GPUs, say what it lacks."""
    required = options.require_gpus and settings.backend == "auto"
    if not (required or settings.backend == "nccl" or settings.device == "cuda"):
        return Placement("gloo", 0, str(inventory))
    size = settings.world_size
    who = "NCCL" if settings.backend == "nccl" else "the test"
    need = "a GPU" if options.share_gpu or size == 1 else f"a GPU for each of {size} ranks"
    remedy = " (--ddp-share-gpu puts several ranks on one)" if inventory.gpus else ""
    backend = "gloo" if settings.backend == "gloo" else "nccl"
    return Placement(backend, size, str(inventory), f"{who} needs {need}; {inventory}{remedy}")


def _nccl_problem(inventory: Inventory) -> str:
    """Return why NCCL cannot be used on these GPUs, or an empty string if it can."""
    if not inventory.nccl:
        return "this torch has no NCCL"
    if any(gpu.startswith("MIG-") for gpu in inventory.gpus):
        return "pytest-ddp does not run NCCL on MIG instances"
    return ""
