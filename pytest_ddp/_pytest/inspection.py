"""Helping the user look into a step: its timeline, and under `--pdb` a post-mortem in a rank."""

import inspect
from collections.abc import Sequence

import pytest

from pytest_ddp._common.stacks import is_pytests, is_users
from pytest_ddp._compat import stdlib
from pytest_ddp._config.keys import IS_REPEAT, RECORDING
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._pytest import reports
from pytest_ddp._pytest.prompts import Prompts
from pytest_ddp._run.group import RequestResult

#: Set on a test once a rank's post-mortem has taken the place of pytest's own.
HAD_POST_MORTEM = pytest.StashKey[bool]()


def keep_recording(item: pytest.Item, result: RequestResult) -> None:
    """Keep the events of the test's latest failed step, or else of its latest step."""
    kept, new = item.stash.get(RECORDING, None), result.recording
    if new is not None and (kept is None or new.has_failed or not kept.has_failed):
        item.stash[RECORDING] = new


def open_post_mortem(
    prompts: Prompts, item: pytest.Item, ranks: Sequence[RankProcess], verdict: Verdict
) -> None:
    """Under `--pdb`, enter the rank with the first cause. If none can be, the verdict says why."""
    is_wanted = item.config.getoption("usepdb", False) and not (
        prompts.quit or IS_REPEAT in item.stash
    )
    if not is_wanted or verdict.status != "failed" or verdict.xfail:
        return
    first = verdict.causes[0]
    if first.outcome.origin == "exit":
        return
    places = sorted(first.outcome.calls, key=lambda call: call[0] != first.outcome.rank)
    # All ranks are involved in a diagnosis or a timeout, and the first may be past reach.
    involved = range(len(ranks)) if first.outcome.origin in ("diagnosis", "timeout") else ()
    places += [[rank, 0] for rank in dict.fromkeys([first.outcome.rank, *first.ranks, *involved])]
    if problem := prompts.post_mortem(
        ranks, places, reports.standalone_report(item, "call", verdict)
    ):
        verdict.notes.append(f"\n--pdb opened no prompt: {problem}")
    else:
        item.stash[HAD_POST_MORTEM] = True


def error_would_escape() -> bool:
    """Say whether an error raised here would fail the test, which does not seem to expect one."""
    frame = inspect.currentframe()
    while frame is not None and not is_pytests(frame.f_code.co_filename):
        if is_users(frame.f_code.co_filename) and stdlib.may_swallow(frame, in_handler=False):
            return False
        frame = frame.f_back
    return True
