"""Wording what exploring has found: a `Finding` for each culprit, and hints where there is none."""

import shlex
from collections.abc import Sequence

import pytest

from pytest_ddp._common.text import abbreviate_list, first_line, table
from pytest_ddp._common.unpatched import os
from pytest_ddp._explore import search
from pytest_ddp._explore.search import Culprit, Failure, ForcedRun, pairs_in
from pytest_ddp._protocol.watch import FileOrder
from pytest_ddp._pytest.sandboxes import explain_refusals
from pytest_ddp._rules.races import changes_files, describe_access
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace.events import CallBegan, FileAccessed
from pytest_ddp.trace.finding import Finding, render

#: A run that has failed by itself lists only its last pairs, which are nearest to the failure.
_MOST_SUSPECTS = 4
_BARRIER = "put a dist.barrier() between the two accesses, on every rank"
_UNCONFIRMED = (
    "The test passed when this order was forced a second time, so the failure also depends on "
    "something else, or has another cause."
)
_HIDDEN = "That run did not have {}, which the test makes if it is missing, as in a new checkout."
#: For each code but that of a file race: the message, what was forced, and the remedy.
_WORDS = {
    search.BEFORE_WAIT: (
        "the result of an async {call} is used before it is waited for",
        "The call's tensors kept their old values until wait(), as on a slow network.",
        "call wait() on the call's Work before anything reads or changes its tensors",
    ),
    search.HASH_SEED: (
        "the test fails if each rank has its own hash seed, as under a launcher",
        "The ranks ran in separate interpreters. With one PYTHONHASHSEED for all, the test passed.",
        "the order of a set of strings, and hash() of one, differ from rank to rank; use sorted() "
        "on the set, and zlib.crc32 or hashlib in place of hash()",
    ),
    search.IMPORT_TIME_VALUE: (
        "the test fails if each rank is an interpreter of its own, as under a launcher",
        "Each rank imported the code for itself, where forked ranks share one import.",
        "do not count on a value made at import, such as a random name, a time or a temporary "
        "folder, being the same on all ranks; make it on one, and broadcast it",
    ),
    search.FLAKY: (
        "the test has passed, and then failed when it was run again",
        "No order that was forced on it explains that.",
        "look for something else that differs from run to run",
    ),
}


def report_on(culprits: Sequence[Culprit], item: pytest.Item) -> str:
    """Return the report on a test, or a call in it, that fails under these orders."""
    _, colons, names = item.nodeid.partition("::")
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    command = shlex.join(["pytest", f"{path}{colons}{names}"])
    return render(finding_on(culprit, command) for culprit in culprits)


def finding_on(culprit: Culprit, command: str = "") -> Finding:
    """Say which order was forced, how the test then failed, and how to replay and to mend that.

    With no pytest `command`, it is about a job, and the caller says how to replay that.
    """
    run, order = culprit.run, culprit.run.order
    assert order is not None
    if isinstance(order, FileOrder) and run.stopped_at:
        message, forced, remedy = _file_race(run, order)
    else:
        message, forced, remedy = _WORDS[culprit.code]
        message = message.format(call=run.held_call)
    ours = message, f"\n{forced}\nThe test then failed:", _UNCONFIRMED
    message, forced, unconfirmed = (
        t if command else t.replace("he test ", "he job ") for t in ours
    )
    details = [
        f"{forced}\n\n{culprit.failure.text.strip(chr(10))}\n",
        unconfirmed if culprit.is_confirmed is False else "",
        _HIDDEN.format(abbreviate_list(run.hidden)) if run.hidden else "",
        explain_refusals(run.refused),
        command and f"Replay just this order: {command} --ddp-replay-order={order.code}",
    ]
    text = "\n".join(filter(None, details))
    return Finding(culprit.code, message, details=text, remedy=remedy, ranks=sorted(run.stopped_at))


def describe_suspects(run: Steering) -> str:
    """List what may have raced in a run that has failed by itself. Empty if there is nothing."""
    lines = []
    if pairs := [pair for pair in pairs_in(run) if not pair.repeat][-_MOST_SUSPECTS:]:
        lines.append("No collective orders these accesses, which may race:")
        for pair in pairs:
            lines.append(
                "  " + ", and then ".join(describe_access(a.rank, a.event) for a in pair[:2])
            )
        lines.append(f"If a pair is the cause, {_BARRIER}.")
    calls = (event.call for _, event in run.events() if isinstance(event, CallBegan))
    own = dict.fromkeys(f"{c.kind} ({c.place})" for c in calls if c.async_site and c.direct)
    if labels := abbreviate_list(list(own)):
        lines.append(f"The result of an async call is there only after its wait(): {labels}.")
    return "\n".join(["The test failed with no order forced.", *lines]) if lines else ""


def describe_unrepeatable(failure: Failure, refused: Sequence[str]) -> str:
    text = (
        "explore gave up, since the test fails when it is run again on new ranks, in whatever "
        f"order ({first_line(failure.gist)}); it must pass twice in a row, with its fixtures set "
        "up anew, or have explore=False"
    )
    return f"{text}\n{explain_refusals(refused, failure.whole_text)}".rstrip()


def _file_race(run: ForcedRun, order: FileOrder) -> tuple[str, str, str]:
    first, second = order.first.rank, order.second.rank
    events = {rank: run.stopped_at[rank] for rank in (first, second) if rank in run.stopped_at}
    sides = [describe_access(rank, event) for rank, event in events.items()]
    if len(sides) == 2:
        sides = sides if run.went_first else sides[::-1]
        headline = f"race between ranks: the test fails if {sides[0]} before {sides[1]}"
    else:
        headline = f"race between ranks: the test fails if the others run ahead before {sides[0]}"
    rows = [[f"rank {rank}", event.kind, event.path, event.place] for rank, event in events.items()]
    held, ahead = (second, first) if run.went_first or first not in events else (first, second)
    if held not in events:
        held, ahead = ahead, held
    forced = (
        f"{table(['', 'access', 'path', 'where'], rows)}\n\nNo collective orders the two. Rank "
        f"{held} was held at its access until rank {ahead} had gone as far as it could."
    )
    return headline, forced, _remedy(list(events.values()))


def _remedy(events: list[FileAccessed]) -> str:
    kinds = {event.kind for event in events}
    same_path = len({event.path for event in events}) == 1
    if kinds == {"mkdir"} or (kinds == {"mkdir", "look"} and same_path):
        return f"make the folder on every rank with exist_ok=True, or on one rank; then {_BARRIER}"
    if len(events) == 2 and all(map(changes_files, events)):
        return f"let one rank do this, or give each rank its own path, or {_BARRIER}"
    if "write" in kinds:
        return (
            f"{_BARRIER}; if a rank polls for the file, write it under another name and "
            "os.replace() it"
        )
    return f"{_BARRIER}, or make both under a file lock"
