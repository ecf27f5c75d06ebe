"""Running a script that starts its own ranks, and judging those as if torchrun had started them.

The script's first process is the *launcher*. It may be a rank too. A *round* is one set of ranks,
such as one call of `mp.spawn` starts; each is supervised and judged apart.
"""

import math
import re
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pytest_ddp._common import clock
from pytest_ddp._common.text import name_ranks
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.debugging import MayExit
from pytest_ddp._protocol.encoding import to_json
from pytest_ddp._protocol.own_ranks import REQUEST_FILE, Claim, DidNoWork, PassedLastStep
from pytest_ddp._protocol.replies import Notice, RankOutcome
from pytest_ddp._protocol.requests import RunScript
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._run import scripts, silent_ranks
from pytest_ddp._run.followed import Desk, FollowedRank
from pytest_ddp._run.judge import judged
from pytest_ddp._run.script_spec import RunSpec, Script, ScriptResult
from pytest_ddp._run.script_supervisor import ScriptSupervisor, final_outcome, kill
from pytest_ddp._run.supervisor import Deadline, RequestResult

_STOPS = (-signal.SIGTERM, -signal.SIGKILL)
_WRONG_SIZE = (
    "the script has started {ranks}, and the test's world size is {size}. Set world_size={started} "
    'in the ddp marker, or give the script its number of ranks in an argument, as "{{world_size}}"'
)
_TWICE = (
    "two of the script's processes have joined the default group as rank {rank}. Give each process "
    "its own rank, and run one group of ranks at a time"
)
_PORTS = (
    "the script's ranks would never meet: rank {one.rank} looks for the others at port {one.port}, "
    "and rank {other.rank} at port {other.port}. Choose the port once, before the ranks start"
)
_NONE = (
    "the script has started no ranks: none of its processes called init_process_group. If it is "
    "written for torchrun, leave own_ranks=True out. If not, tell it to use {size}, and to wait "
    "for them; one that counts GPUs needs --ddp-device=virtual"
)
_SEVERAL_ROUNDS = (
    "the script has started its ranks {count} times, and a job is compared or recorded in one set "
    "of ranks; give the job arguments with which it starts them once"
)


def run(script: Script, spec: RunSpec) -> tuple[list[ScriptResult], RequestResult]:
    """Do what `scripts.run` does, with one start of the script."""
    __tracebackhide__ = True
    settings, rounds = spec.settings, list[tuple[list[ScriptResult], RequestResult]]()
    if settings.env is not None or len(settings.layout.ranks_per_node) > 1:
        raise ValueError(
            "own_ranks=True starts the script once, on one node and with no launcher's variables; "
            "leave out nodes= and env=, or else own_ranks=True"
        )
    with ExitStack() as stack:
        (process,) = scripts.start(script, spec, stack)
        launcher = _Launcher(process, Desk(process.server.scratch, stack))
        request = scripts.request_for(script, spec, process, stack)
        request = replace(request, desk=launcher.desk.folder)
        deadline = Deadline.after(spec.seconds)
        while not rounds or (rounds[-1][1].verdict.status == "passed" and launcher.desk.claims):
            with ExitStack() as of_round:
                ranks = [
                    of_round.enter_context(closing(FollowedRank(rank, process)))
                    for rank in range(settings.world_size)
                ]
                supervisor = _RoundSupervisor(ranks, launcher, spec)
                supervisor.send([replace(request, rank=r.rank) for r in ranks], 0, spec.steering)
                if not rounds:
                    launcher.begin(request, supervisor.watch)
                result = supervisor.wait_through_alarms(deadline)
                rounds.append((supervisor.results, judged(result, settings)))
    return _joined(rounds, spec)


def ranks_started(report: str) -> int:
    """Return how many ranks a script has started, if its run has failed for that number; else 0."""
    found = re.search(r"^the script has started .* Set world_size=(\d+)", report)
    return int(found[1]) if found else 0


def _joined(
    rounds: Sequence[tuple[list[ScriptResult], RequestResult]], spec: RunSpec
) -> tuple[list[ScriptResult], RequestResult]:
    """Return the last round, with the output, the notices and the fired faults of all."""
    (last, result), earlier = rounds[-1], [result for _, result in rounds[:-1]]
    processes = [
        replace(
            process,
            stdout="".join(own[process.rank].stdout for own, _ in rounds),
            stderr="".join(own[process.rank].stderr for own, _ in rounds),
        )
        for process in last
    ]
    result = scripts.with_earlier(result, earlier)
    if earlier and (spec.plan is not None or spec.settings.is_recorded):
        text = _SEVERAL_ROUNDS.format(count=len(rounds))
        result.outcomes[0].notices.append(Notice("unchecked", "", text))
    return processes, result


class _Launcher:
    """The script's first process, and what it has said on its own channel."""

    def __init__(self, process: RankProcess, desk: Desk) -> None:
        self.process, self.desk = process, desk
        #: Its script has ended. It then waits for `release`, since its exit ends all the others.
        self.said: RankOutcome | None = None
        self.did_no_work = self._is_released = False

    @property
    def has_ended(self) -> bool:
        return self.said is not None or self.process.child.code is not None

    def begin(self, request: RunScript, watch: Watch | None) -> None:
        request = replace(request, watch=watch)
        Path(self.desk.folder, REQUEST_FILE).write_text(to_json(request), encoding="utf-8")
        self.process.requests.send(request)

    def listen(self) -> None:
        self.desk.serve()
        while inbox := self.process.requests.drain():
            message = inbox.popleft()
            self.said = message if isinstance(message, RankOutcome) else self.said
            self.did_no_work |= isinstance(message, DidNoWork)

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self.process.requests.send(MayExit())


class _RoundSupervisor(ScriptSupervisor):
    """Waits until the ranks have exited, and the launcher has too or has begun another round."""

    def __init__(self, ranks: list[FollowedRank], launcher: _Launcher, spec: RunSpec) -> None:
        super().__init__(list(ranks), spec)
        self._followed, self._launcher = ranks, launcher
        #: The vacant ranks for which a process that has failed was meant.
        self._failed_early: dict[int, RankOutcome] = {}
        #: The ranks that told of a failure before any was stopped. A slow exit does not undo that.
        self._failed_unprompted: set[int] = set()
        self._late_launcher: RankOutcome | None = None
        self._has_killed_launcher = False

    @property
    def _vacant(self) -> list[FollowedRank]:
        return [rank for rank in self._followed if rank.claim is None]

    @property
    def _is_past_last_step(self) -> bool:
        return all(PassedLastStep() in self._messages[rank.rank] for rank in self._followed)

    def time_out(self, seconds: float) -> None:
        vacant, process = self._vacant, self._launcher.process
        if len(vacant) == len(self._followed) or not self._pending:
            (late,) = silent_ranks.timeout_outcomes([process], seconds, None, ())
            self._late_launcher = late
        elif vacant:
            names = name_ranks([rank.rank for rank in vacant])
            self._notes.append(f"No process of the script has joined the default group as {names}.")
        self._give_up_vacant()
        if self._pending:
            super().time_out(seconds)
        self.stop()

    def stop(self) -> None:
        self._offer_post_mortem()
        self._has_killed_launcher |= self._launcher.process.child.code is None
        self._is_stopping = True
        self._signalled.update(self._pending)
        kill([self._launcher.process])
        super().stop()

    def _read(self, timeout: float) -> bool:
        launcher = self._launcher
        has_ended = launcher.process.child.code is not None  # Then all that it said has come.
        launcher.listen()
        for rank in self._followed:
            said = self._outcomes.get(rank.rank)
            likely = -signal.SIGKILL if said is None else int(said.status != "passed")
            rank.look(launcher.desk.exit_codes, likely)
        for claim, channel in list(launcher.desk.claims):
            if not (self._is_stopping or self._diagnosis) and self._may_grant(claim):
                launcher.desk.claims.remove((claim, channel))
                self._followed[claim.rank].grant(claim, channel)
        self._note_early_failures()
        if has_ended or launcher.said is not None:
            self._give_up_vacant()
        is_last = all(self._followed[rank].is_launcher for rank in self._pending)
        if launcher.said is not None and (is_last or self._is_stopping) and not self._on_failure:
            launcher.release()
        return super()._read(timeout)

    def _may_grant(self, claim: Claim) -> bool:
        """Say whether the claim belongs to this round. One that can belong to none ends the run."""
        size = len(self._followed)
        if claim.world_size != size or claim.rank not in range(size):
            started = max(claim.world_size, claim.rank + 1)
            self._refuse(_WRONG_SIZE.format(ranks=_count(started), size=size, started=started))
        elif (rank := self._followed[claim.rank]).claim is None:
            for other in (own.claim for own in self._followed):
                if other and claim.port and other.port not in (0, claim.port):
                    self._refuse(_PORTS.format(one=other, other=claim))
                    return False
            return claim.rank in self._pending
        elif claim.rank not in self._outcomes and not self._has_unread(rank) and rank.is_running:
            self._refuse(_TWICE.format(rank=claim.rank))
        return False

    def _note_early_failures(self) -> None:
        """A process that ran what the ranks run, and failed, was meant for a vacant rank."""
        failures = self._launcher.desk.early_failures
        entries = {rank.claim.entry for rank in self._followed if rank.claim}
        for failure in list(failures):
            vacant = [rank.rank for rank in self._vacant if rank.rank not in self._failed_early]
            if vacant and (failure.entry in entries or (self._launcher.has_ended and not entries)):
                failures.remove(failure)
                rank = failure.outcome.rank if failure.outcome.rank in vacant else vacant[0]
                self._failed_early[rank] = replace(failure.outcome, rank=rank)
                self._pending.pop(rank, None)
                self._record(self._failed_early[rank])

    def _give_up_vacant(self) -> None:
        for rank in self._vacant:
            if self._pending.pop(rank.rank, None):
                self._record(RankOutcome(rank.rank, "stopped", "never joined the default group"))
                self._begin_grace()

    def _record(self, outcome: RankOutcome) -> None:
        super()._record(outcome)
        if outcome.status == "failed" and not outcome.origin and not self._is_stopping:
            self._failed_unprompted.add(outcome.rank)
            if not (outcome.peer_lost or self._on_failure):
                self._begin_grace()  # The launcher does not exit before it is let go.

    def _act(self, deadline: Deadline) -> None:
        if self._is_stopping and self._vacant:
            self.stop()  # The others wait in `init_process_group`, where no handler runs.
        super()._act(deadline)

    def _finish(self, deadline: Deadline) -> None:
        launcher, child = self._launcher, self._launcher.process.child
        self._examine(Deadline.after(0))
        if self._is_past_last_step and not any(rank.is_launcher for rank in self._followed):
            self.stop()  # What the script would do next counts on ranks that have trained in full.
        while child.code is None and not self._has_killed_launcher:
            now = clock.seconds()
            self._offer_post_mortem()
            if self._diagnosis or (not launcher.has_ended and now > self._terminate_at):
                self.stop()
            elif now > deadline.at:
                self.time_out(deadline.seconds)
            elif launcher.desk.claims and self._terminate_at == math.inf:
                break
            elif launcher.desk.claims:  # A rank has come too late, and would wait for ever.
                self.stop()
            else:
                self._on_failure = None if launcher.said else self._on_failure
                self._read(self.tick)
        self._read(0)
        if child.code is not None:
            launcher.desk.claims.clear()
        super()._finish(deadline)

    def _final_outcomes(self) -> dict[int, RankOutcome]:
        """Blame the first cause, and not the ranks that the script has then stopped itself."""
        outcomes = super()._final_outcomes() | {r.rank: self._of_vacant(r) for r in self._vacant}
        for rank in self._failed_unprompted - self._failed_early.keys():
            outcomes[rank] = final_outcome(self._outcomes[rank], self.results[rank])
        killed = {
            result.rank: result.returncode
            for result, rank in zip(self.results, self._followed, strict=True)
            if result.returncode in _STOPS and outcomes[result.rank].origin == "crash"
            if not rank.is_launcher
        }
        failed = {r for r, own in outcomes.items() if own.status == "failed" and not own.peer_lost}
        has_cause = bool(failed - killed.keys())
        is_explained = has_cause or self._diagnosis or (failed and self._has_killed_launcher)
        own = None if is_explained and not self._late_launcher else self._failure_of_launcher()
        is_killed = (self._launcher.process.child.code or 0) < 0
        own = own if not failed or self._vacant or is_killed else None
        for rank, code in killed.items():
            if has_cause or own or (code == -signal.SIGTERM and -signal.SIGKILL in killed.values()):
                summary = f"{outcomes[rank].summary} on being stopped"
                outcomes[rank] = RankOutcome(rank, "stopped", summary)
        if own is not None:
            outcomes[0] = own
        elif self._vacant and not failed and not self._diagnosis:
            return self._without_ranks(outcomes)
        return outcomes

    def _of_vacant(self, rank: FollowedRank) -> RankOutcome:
        never = RankOutcome(rank.rank, "stopped", "never joined the default group")
        return self._failed_early.get(rank.rank, never)

    def _failure_of_launcher(self) -> RankOutcome | None:
        own, code = self._late_launcher, self._launcher.process.child.code
        if self._is_past_last_step or any(rank.is_launcher for rank in self._followed):
            return None
        if own is None and code is not None:
            said = self._launcher.said or RankOutcome(0, "failed", origin="crash")
            own = final_outcome(said, replace(self.results[0], returncode=code))
        if own is None or own.status == "passed":
            return None
        return replace(own, summary=f"{own.summary} (in the process that starts the ranks)")

    def _without_ranks(self, outcomes: dict[int, RankOutcome]) -> dict[int, RankOutcome]:
        """Judge a script that has ended well, although not all of its ranks came to be."""
        size = len(self._followed)
        if len(self._vacant) < size:
            started = size - len(self._vacant)
            self._refuse(_WRONG_SIZE.format(ranks=_count(started), size=size, started=started))
        elif self._launcher.did_no_work and (notice := self._notice_on_gpus()):
            self.results = [replace(result, returncode=0) for result in self.results]
            return {rank: RankOutcome(rank, "passed", notices=[notice]) for rank in outcomes}
        else:
            self._refuse(_NONE.format(size=_count(size)))
        return outcomes


def _count(ranks: int) -> str:
    return f"{ranks} rank{'s' * (ranks != 1)}"
