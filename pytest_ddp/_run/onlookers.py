"""What lets the user follow ranks: their output, their prompts and the record of their events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pytest_ddp._common.stacks import Frame
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._rules.recording import Collector, Ending, Recording
from pytest_ddp._run.journals import Journals
from pytest_ddp._run.monitor import CollectiveMonitor
from pytest_ddp._run.steering import Steering

if TYPE_CHECKING:
    from pytest_ddp._pytest.prompts import Prompts


@dataclass(frozen=True)
class Onlookers:
    """How the user follows the ranks of every group, and of every script."""

    show_output: Callable[[Sequence[RankProcess]], None]
    prompts: "Prompts"
    #: All events are kept for a page, where otherwise only the last few are for the report.
    wants_timeline: bool

    def watch_for(self, steering: Steering | None, journals: Journals) -> Watch | None:
        """Return what the ranks must record besides their calls."""
        watch = steering.watch if steering else Watch() if journals.wants_files else None
        return replace(watch or Watch(), counts_steps=True) if self.wants_timeline else watch

    def journals_of(self, ranks: Sequence[RankProcess]) -> Journals:
        return Journals([process.journal for process in ranks], with_waits=self.wants_timeline)

    def monitor_for(self, journals: Journals) -> CollectiveMonitor:
        log = Collector.for_timeline(len(journals.readers), is_for_page=self.wants_timeline)
        return CollectiveMonitor(journals.readers, log=log)


def record(
    monitor: CollectiveMonitor | None, verdict: Verdict, outcomes: Sequence[RankOutcome]
) -> Recording:
    """Take a copy of what the ranks have done so far, with how each has ended the step."""
    first = verdict.causes[0] if verdict.status == "failed" else None
    endings = {}
    for one in outcomes:
        is_bystander = one.status == "stopped" or one.peer_lost
        status = "stopped" if is_bystander else "failed" if one.status == "failed" else "finished"
        text = "lost the connection to a peer" if one.peer_lost else one.summary or "finished"
        place = Frame(one.path, one.line, "") if one.path else None
        is_cause = (
            first is not None and first.outcome.origin != "diagnosis" and one.rank in first.ranks
        )
        endings[one.rank] = Ending(status, text, place, one.at, is_cause)
    logs = monitor.logs(read_first=first is not None) if monitor else Collector(0)
    calls = {(rank, serial) for rank, serial in first.outcome.calls} if first else set()
    return Recording(logs, endings, calls, has_failed=first is not None)
