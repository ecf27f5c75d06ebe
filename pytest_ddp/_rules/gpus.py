"""The rule that each rank keeps its tensors to its own GPU."""

from collections import defaultdict
from collections.abc import Iterator

from pytest_ddp._common.text import name_ranks
from pytest_ddp.trace import Finding, Trace
from pytest_ddp.trace.codes import OTHER_RANKS_GPU
from pytest_ddp.trace.records import GpuUse

_BY_PEFT = "loaded by peft"
_COST = (
    "No GPU refuses that. But each such rank holds those tensors and a CUDA context there, and so "
    "that GPU runs out of memory first."
)


def own_gpus(trace: Trace) -> Iterator[Finding]:
    """Find the ranks that have put a tensor on a GPU which another rank has for its own."""
    uses = {rank.rank: use for rank in trace.ranks for use in rank.records_of(GpuUse)}
    owners = {use.own: rank for rank, use in uses.items()}
    guests: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for rank, use in uses.items():
        for gpu in sorted(use.others.keys() & owners.keys()):
            guests[use.others[gpu].partition(", ")[2]].setdefault(rank, gpu)
    for origin, by_rank in guests.items():
        rank, gpu = next(iter(by_rank.items()))
        evidence = (
            f"Rank {rank}'s is on {uses[rank].others[gpu]}. That GPU is rank {owners[gpu]}'s."
        )
        yield Finding(
            OTHER_RANKS_GPU,
            f"{name_ranks(list(by_rank))} put a tensor on another rank's GPU",
            details=f"{evidence}\n{_COST}",
            remedy=_remedy(origin),
            where=origin.rpartition(" ")[2],
            ranks=tuple(by_rank),
            severity="warning" if origin.startswith(_BY_PEFT) else "error",
        )


def _remedy(origin: str) -> str:
    if origin.startswith(_BY_PEFT):
        return 'give from_pretrained the torch_device= of this rank, or "cpu"; its default is GPU 0'
    if origin.startswith("loaded"):
        return (
            "pass map_location to torch.load, and move tensors to the CPU before an object "
            "collective pickles them: a tensor returns to the GPU that it was saved from"
        )
    return (
        'call torch.cuda.set_device(local_rank) before anything uses "cuda" with no index, in '
        "each thread, and give no fixed index"
    )
