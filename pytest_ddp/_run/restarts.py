"""torchrun's `--max-restarts`: when a rank of a script dies, all ranks are started again.

An *attempt* is one start of all ranks. Each has its own processes and rendezvous, and is judged
apart. Only a death is forgiven: whatever else fails an attempt ends the run with that verdict.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pytest_ddp._common import clock
from pytest_ddp._common.text import first_line
from pytest_ddp._config.settings import Settings
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.processes import ImportsSeen
from pytest_ddp._protocol.replies import Notice, RankOutcome
from pytest_ddp._protocol.verdict import Cause, Verdict
from pytest_ddp._run import scripts
from pytest_ddp._run.judge import judged, judged_unfinished
from pytest_ddp._run.script_spec import RunSpec, Script, ScriptResult
from pytest_ddp._run.scripts import Attempt
from pytest_ddp._run.supervisor import RequestResult
from pytest_ddp.trace.codes import UNCHECKED
from pytest_ddp.trace.records import LoopRecord

_ASSERTED = (
    "The script was not restarted, since that would hide a failed assertion. To imitate a crash, "
    "raise another exception."
)
_EXITED_WELL = "The script was not restarted, since a rank that has failed exited with 0."
_NO_RECORD = "{check} did not judge attempt {number}, since a rank that is killed leaves no record"
_NO_WHOLE_TRACE = "the rules judged only the last attempt, since the earlier traces break off"

#: It is given an attempt's processes, and a line that says why another attempt follows.
OnRestart = Callable[[Sequence[ScriptResult], str], None]


def run(
    script: Script, spec: RunSpec, limit: int, on_restart: OnRestart
) -> tuple[list[ScriptResult], RequestResult]:
    """Do what `scripts.run` does, with up to `limit` restarts. They share the one time limit."""
    __tracebackhide__ = True
    earlier: list[Attempt] = []
    while True:
        may_restart = len(earlier) < limit
        attempt = _next_attempt(script, _sparing_deaths(spec) if may_restart else spec, earlier)
        if not (may_restart and _is_death(attempt.result.verdict)):
            result = judged(attempt.result, spec.settings)
            break
        result = judged_unfinished(attempt.result, spec.settings)
        if not _is_death(result.verdict):
            break
        if obstacle := _obstacle(attempt):
            result.verdict.notes.append(obstacle)
            break
        if attempt.is_cut_short or clock.seconds() > attempt.deadline.at:
            result = _timed_out(result, attempt.deadline.seconds)
            break
        earlier.append(replace(attempt, result=result))
        count = f"restart {len(earlier)} of {script.max_restarts}"
        on_restart(attempt.processes, f"{count}, after {_causes_of(result.verdict)}")
    if spec.sources:  # Only now, since no time limit covers the start of a new warm server.
        seen = (imports for own in (*earlier, attempt) for imports in own.result.said(ImportsSeen))
        spec.sources.learn(script.argv, script.cwd, seen)
    processes, result = _joined(script, attempt, result, earlier)
    result.outcomes[0].notices.extend(_remarks(spec.settings, earlier))
    return processes, result


def _next_attempt(script: Script, spec: RunSpec, earlier: Sequence[Attempt]) -> Attempt:
    """Make it with the faults that have fired on no rank yet."""
    __tracebackhide__ = True
    faults = spec.settings.inject
    spent = {position for own in earlier for position, _ in own.result.fired_faults}
    left = [position for position in range(len(faults)) if position not in spent]
    settings = replace(spec.settings, inject=tuple(faults[position] for position in left))
    attempt = scripts.attempt(
        replace(script, restart_count=len(earlier)),
        replace(spec, settings=settings),
        earlier[0].deadline if earlier else None,
    )
    fired = {(left[position], rank) for position, rank in attempt.result.fired_faults}
    # A fault for every rank may have ended its attempt before it reached them all.
    fired |= {(position, rank) for position in spent for rank in range(settings.world_size)}
    return replace(attempt, result=replace(attempt.result, fired_faults=frozenset(fired)))


def _sparing_deaths(spec: RunSpec) -> RunSpec:
    """Keep `--pdb` out of a rank whose death is about to be forgiven."""

    def on_failure(ranks: Sequence[RankProcess], verdict: Verdict) -> None:
        if spec.on_failure and (not _is_death(verdict) or _has_failed_assertion(verdict)):
            spec.on_failure(ranks, verdict)

    return replace(spec, on_failure=on_failure) if spec.on_failure else spec


def _is_death(verdict: Verdict) -> bool:
    origins = {cause.outcome.origin for cause in verdict.causes}
    return verdict.status == "failed" and origins <= {"", "crash"}


def _has_failed_assertion(verdict: Verdict) -> bool:
    """The functions of `pytest_ddp.checks` fail so, as do a script's own checks."""
    return any(cause.outcome.exception_name == "AssertionError" for cause in verdict.causes)


def _obstacle(attempt: Attempt) -> str:
    """Say why an attempt that has failed by itself must not be followed by another, if so."""
    verdict = attempt.result.verdict
    if _has_failed_assertion(verdict):
        return _ASSERTED
    blamed = (rank for cause in verdict.causes for rank in cause.ranks)
    return "" if all(attempt.processes[rank].returncode for rank in blamed) else _EXITED_WELL


def _timed_out(result: RequestResult, seconds: float) -> RequestResult:
    """Put first that the time ran out while the ranks were being stopped."""
    verdict = result.verdict
    summary = f"timed out after {seconds:g} s, before the script could be restarted"
    ranks = [outcome.rank for outcome in result.outcomes if outcome.status == "stopped"]
    ranks = ranks or verdict.causes[0].ranks
    late = RankOutcome(ranks[0], "failed", summary, origin="timeout", fatal=True)
    return replace(result, verdict=replace(verdict, causes=[Cause(ranks, late), *verdict.causes]))


def _remarks(settings: Settings, earlier: Sequence[Attempt]) -> Iterator[Notice]:
    """Say which checks have judged an attempt that has been forgiven, and which could not."""
    for number, own in enumerate(earlier, 1):
        ranks = own.result.trace.ranks if own.result.trace else ()
        if _has_compared_replicas(own.result):  # It may have left the last attempt no step to make.
            yield Notice("compared", "check_sync", "")
        if not all(rank.records_of(LoopRecord) for rank in ranks):
            for check in ("check_data", "check_rng"):
                if getattr(settings, check):
                    yield Notice("remark", check, _NO_RECORD.format(check=check, number=number))
    if earlier and settings.rules:
        yield Notice("remark", "rules", _NO_WHOLE_TRACE)


def _has_compared_replicas(result: RequestResult) -> bool:
    """The last step of a rank that dies is not judged, so each must have made one before it."""
    found = result.findings.get("check_sync")
    if result.trace is None or found is None or any(one.code == UNCHECKED for one in found):
        return False
    return all(len(rank.steps) > 1 for rank in result.trace.ranks)


def _causes_of(verdict: Verdict) -> str:
    texts = []
    for cause in verdict.causes:
        place = f" ({cause.outcome.path}:{cause.outcome.line})" if cause.outcome.path else ""
        texts.append(first_line(cause.headline) + place)
    return "; ".join(texts)


def _joined(
    script: Script, last: Attempt, result: RequestResult, earlier: Sequence[Attempt]
) -> tuple[list[ScriptResult], RequestResult]:
    """Return how the last attempt has ended, with what is known of the earlier ones."""
    if earlier and result.verdict.status != "passed":
        lines = [f"\nThat was attempt {len(earlier) + 1}, with max_restarts={script.max_restarts}."]
        for number, own in enumerate(earlier, 1):
            lines.append(f"Attempt {number} ended with {_causes_of(own.result.verdict)}")
        result.verdict.notes.extend(lines)
    processes = [
        replace(process, earlier=tuple(own.processes[process.rank] for own in earlier))
        for process in last.processes
    ]
    return processes, scripts.with_earlier(result, [own.result for own in earlier])
