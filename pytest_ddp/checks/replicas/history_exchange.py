"""Collecting the ranks' step histories on the rank whose test ends last, and judging them."""

import json
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from pytest_ddp.checks.replicas.compare_histories import find_divergences
from pytest_ddp.checks.replicas.divergence_report import report_earliest
from pytest_ddp.checks.replicas.recorder import StepRecorder
from pytest_ddp.checks.replicas.step_history import StepHistory
from pytest_ddp.checks.support.last_rank import Handover


@dataclass(frozen=True)
class Judgement:
    """What the last rank makes of all histories."""

    error: AssertionError | None
    has_compared: bool
    #: How many of this rank's stepped models, or single parameters, had no counterpart.
    unpaired: int


@dataclass(eq=False)
class HistoryExchange:
    """This rank's recorders for the models of one process group, and that group's store."""

    handover: Handover
    recorders: list[StepRecorder] = field(default_factory=list)

    def submit(self) -> Judgement | None:
        """Store this rank's histories. On the last rank to do so, judge those of all."""
        has_replica = any(one.history.steps and not one.is_guess for one in self.recorders)
        # JSON rather than pickle, because the store may be on another machine and open to others.
        own = json.dumps([has_replica, [one.finish() for one in self.recorders]], default=_fields)
        if (texts := self.handover.submit(own)) is None:
            return None
        stored = {rank: json.loads(text) for rank, text in texts.items()}
        histories = {r: list(map(StepHistory.from_json, data)) for r, (_, data) in stored.items()}
        divergences = find_divergences(histories)
        stepped = Counter(
            signature
            for own in histories.values()
            for signature in {h.signature for h in own if h.steps}
        )
        is_paired = any(count > 1 for count in stepped.values())
        return Judgement(
            report_earliest(divergences) if divergences else None,
            is_paired or any(flag for flag, _ in stored.values()),
            sum(stepped[one.signature] == 1 for one in histories[self.handover.rank]),
        )


def _fields(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields, without the deep copy that `dataclasses.asdict` makes."""
    return {one.name: getattr(record, one.name) for one in fields(record)}
