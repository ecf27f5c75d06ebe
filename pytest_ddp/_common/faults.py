"""A fault that a test asks to have injected."""

import signal
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass

from pytest_ddp._common.arguments import require_count
from pytest_ddp._common.text import name_ranks

BAD_NUMBERS = ("inf", "nan")


@dataclass(frozen=True)
class Fault:
    """A signal that a rank gets as an optimizer step ends, or a bad number in its gradients.

    `kind` is a signal or its name, such as "SIGTERM"; or "inf" or "nan", which is put into a
    gradient as the backward pass of that step ends. Steps count from 1. `rank=None` is every rank.
    """

    kind: str | signal.Signals
    _: KW_ONLY
    step: int
    rank: int | None = None

    def __post_init__(self) -> None:
        name = self.kind.name if isinstance(self.kind, signal.Signals) else str(self.kind)
        name = name.lower() if name.lower() in BAD_NUMBERS else name.upper()
        if name not in (*BAD_NUMBERS, *signal.Signals.__members__):
            raise ValueError(
                f"Fault takes a signal such as 'SIGTERM', or 'inf' or 'nan'; got {self.kind!r}"
            )
        object.__setattr__(self, "kind", name)
        require_count("Fault: step", self.step)
        if self.rank is not None:
            require_count("Fault: rank", self.rank, least=0)


def describe_unfired(
    faults: Sequence[Fault], fired: Collection[tuple[int, int]], size: int, *, ended_well: bool
) -> str:
    """Say which fault never fired, if any. `fired` has pairs of a fault's position and a rank.

    Unless all ranks `ended_well`, one that fired may have kept the others from getting so far.
    """
    for position, fault in enumerate(faults):
        ranks = range(size) if fault.rank is None else [fault.rank]
        missed = [rank for rank in ranks if (position, rank) not in fired]
        if missed and (ended_well or len(missed) == len(ranks)):
            moment = "backward pass" if fault.kind in BAD_NUMBERS else "end"
            return (
                f"{fault!r} never fired on {name_ranks(missed)}, which did not reach the {moment} "
                f"of optimizer step {fault.step}; train for longer, or give an earlier step="
            )
    return ""
