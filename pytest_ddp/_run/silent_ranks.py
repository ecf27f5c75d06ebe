"""Writing the outcome of a rank that cannot write its own: it is dead, or out of time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from signal import SIGKILL

from pytest_ddp._common import stacks
from pytest_ddp._common.text import describe_exit, name_ranks
from pytest_ddp._common.unpatched import time
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.channel import STACK_SIGNAL
from pytest_ddp._protocol.replies import Origin, RankOutcome, RankWarning
from pytest_ddp._rules.agreement import OpenCall
from pytest_ddp._rules.explanation import call_name

_STACK_TIMEOUT = 1.0
#: faulthandler writes a dump a frame at a time, and marks no end.
_DUMP_TIME = 0.05
_EXIT_TICK = 0.05
_SLOW_EXIT = (
    "pytest-ddp has killed a rank that did not exit in time; look for an exit handler, or a "
    "`__del__`, that waits"
)


def crash_outcome(process: RankProcess, summary: str) -> RankOutcome:
    """Describe a dead rank, with the stack that faulthandler wrote as it died."""
    return _outcome(process, summary, "crash", stacks.parse_dump(process.stacks.text()))


def await_last_answer(process: RankProcess, deadline: float) -> None:
    """Wait until a rank that was told to exit has answered, or is gone."""
    channel = process.requests
    while not channel.at_eof and process.child.code is None and time.monotonic() < deadline:
        if any(isinstance(message, RankOutcome) for message in channel.inbox):
            return
        if channel.is_readable(_EXIT_TICK):  # An answer may be longer than the socket holds.
            channel.pump()
        process.server.check()


def exit_outcome(process: RankProcess, deadline: float) -> RankOutcome:
    """After `await_last_answer`, wait for a rank that is killed at `deadline`. Say how it ended."""
    channel, said = process.requests, None
    in_time = process.server.wait_for_exit(
        [process.child], deadline - time.monotonic() - _EXIT_TICK
    )
    for message in channel.drain():
        said = message if isinstance(message, RankOutcome) else said
    code = process.child.code
    if code is None or not in_time or (code == -SIGKILL and said and time.monotonic() >= deadline):
        warning = RankWarning.of_plugin(_SLOW_EXIT)
        said = said or RankOutcome(process.rank, "passed")
        return replace(said, warnings=[*said.warnings, warning])
    if said is not None and (code == 0 or said.status == "failed"):
        return said
    summary = describe_exit(code) if process.server.alive else process.server.loss
    crash = crash_outcome(process, f"{summary} {'after its test' if said is None else 'at exit'}")
    # The main thread was only waiting, unless it was in the user's code.
    return crash if stacks.is_users(crash.path or "<none>") else replace(crash, path="", details="")


def timeout_outcomes(
    late: Sequence[RankProcess],
    seconds: float,
    awaited: Mapping[int, OpenCall] | None,
    needed: Collection[int],
) -> list[RankOutcome]:
    """Describe the ranks that are out of time, with their stacks.

    Those that the others wait for come first, and those that only wait come last. `awaited` has
    the call that each rank waits for; without it, the stacks must tell who waits. The `needed`
    ranks have yet to match a call, which another rank may be polling.
    """
    dumps = _dump_stacks(late)
    waited_for = {rank for call in (awaited or {}).values() for rank in call.missing}

    def precedence(process: RankProcess) -> tuple[bool, ...]:
        rank = process.rank
        waits = stacks.is_in_collective(dumps[rank]) if awaited is None else rank in awaited
        return waits, rank not in waited_for, rank not in needed

    outcomes = []
    for process in sorted(late, key=precedence):
        outcome = _outcome(
            process, f"timed out after {seconds:g} s", "timeout", dumps[process.rank]
        )
        if call := (awaited or {}).get(process.rank):
            waiting = f"waiting in {call_name(call.entry)} for {name_ranks(call.missing)}"
            outcome = replace(outcome, summary=f"{outcome.summary}, {waiting}")
        outcomes.append(outcome)
    return outcomes


def _dump_stacks(processes: Sequence[RankProcess]) -> dict[int, list[list[stacks.Frame]]]:
    for process in processes:
        process.signal(STACK_SIGNAL)
    give_up = time.monotonic() + _STACK_TIMEOUT
    while time.monotonic() < give_up and not all(process.stacks.unread() for process in processes):
        time.sleep(0.01)
    time.sleep(_DUMP_TIME)
    return {process.rank: stacks.parse_dump(process.stacks.text()) for process in processes}


def _outcome(
    process: RankProcess, summary: str, origin: Origin, threads: list[list[stacks.Frame]]
) -> RankOutcome:
    frame = stacks.innermost_users(threads)
    return RankOutcome(
        process.rank,
        "failed",
        summary,
        frame.path if frame else "",
        frame.line if frame else 0,
        details=stacks.format_stacks(threads),
        origin=origin,
        at=time.time(),
        fatal=True,
    )
