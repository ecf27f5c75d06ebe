"""Running tests that were written for other harnesses, with their bodies unedited.

`spawn` takes the place of `torch.multiprocessing.spawn`. For torch's MultiProcessTestCase and
MultiProcContinuousTest the controller plays torch's parent process: it runs `setUp` and `tearDown`,
and in place of the body it has new ranks do what torch's would. So classes that override either
side keep working.
"""

import functools
import importlib
import re
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any
from unittest import SkipTest, mock

import pytest

from pytest_ddp import _roles
from pytest_ddp._common.errors import RankError
from pytest_ddp._common.text import describe_exit
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import sharing
from pytest_ddp._compat.torch import harness_classes
from pytest_ddp._config.keys import CONTEXT, ON_RANKS, SHARED_TMP
from pytest_ddp._pytest.handle import GroupHandle


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(rank, *args)` in `nprocs` new processes, and wait for them.

    They have torchrun's variables and no process group. A failure raises a `RankError` that is also
    torch's `ProcessRaisedException` or `ProcessExitedException`. `daemon` and `start_method` are
    accepted and change nothing.
    """
    __tracebackhide__ = True
    session = _roles.running_session()
    if session is None or CONTEXT in session.config.stash:
        raise RuntimeError(
            "pytest_ddp.spawn works in a test that does not itself run on ranks; call it from "
            "such a test, which under --ddp-all needs @pytest.mark.no_ddp"
        )
    if not join:
        raise ValueError(
            "pytest_ddp.spawn cannot leave processes running, got join=False; use join=True, or "
            "keep torch.multiprocessing.spawn for this test"
        )
    driver = _roles.controller(session).driver
    settings: dict[str, Any] = {"world_size": nprocs, "init": False, "fresh": True}
    group = GroupHandle(driver).using(**settings)
    arguments = tuple(args)
    # What a queue or a shared tensor is pickled to can be loaded only once.
    parcels = [sharing.pack(arguments) for _ in range(nprocs)]
    try:
        group.run(_spawned_rank, fn, parcels)
    except RankError as error:
        raise _as_torchs(error) from error.__cause__ or error.__context__
    finally:
        driver.release_ranks(settings)


def _spawned_rank(fn: Callable[..., object], parcels: list[sharing.Parcel]) -> None:
    __tracebackhide__ = True
    rank = int(os.environ["RANK"])
    try:
        fn(rank, *sharing.unpack(parcels[rank]))
    except SystemExit as exit_:
        if exit_.code:
            raise


def _as_torchs(error: RankError) -> RankError:
    """Return the same error, in a class that an existing `pytest.raises` also expects."""
    first = error.failures[error.rank]
    has_exited = first.message.startswith(("died of", "exited with", "SystemExit"))
    name = "ProcessExitedException" if has_exited else "ProcessRaisedException"
    theirs = getattr(importlib.import_module("torch.multiprocessing"), name)
    both: Any = type("RankError", (RankError, theirs), {"__module__": "pytest_ddp"})
    converted: RankError = both.__new__(both, *error.args)
    attributes = {**vars(error), "msg": str(error), "error_index": error.rank}
    if has_exited:
        attributes["exit_code"], attributes["signal_name"] = _how_it_ended(first.message)
    for attribute, value in attributes.items():
        setattr(converted, attribute, value)  # Some of torch's are slots.
    return converted


def _how_it_ended(message: str) -> tuple[int, str | None]:
    """Return the exit code and the name of the signal, if any, that a failure's message gives."""
    if found := re.match(r"died of (SIG\w+)", message):
        return -signal.Signals[found[1]], found[1]
    if found := re.match(r"died of signal (\d+)", message):
        return -int(found[1]), None
    found = re.match(r"exited with code (\d+)|SystemExit: (-?\d+)$", message)
    return (int(found[1] or found[2]) & 0xFF if found else 1), None


def adapted(item: pytest.Item) -> AbstractContextManager[None]:
    """Return the block in which this process runs its part of the test."""
    assert isinstance(item, pytest.Function)
    if context := item.config.stash.get(CONTEXT, None):
        return _in_half_moved_class(item, context.rank, context.world_size)
    if item.stash[ON_RANKS] or not harness_classes.starts_processes(item.cls):
        return nullcontext()
    return _driving(item, GroupHandle(_roles.controller(item.session).driver))


@contextmanager
def _in_half_moved_class(item: pytest.Function, rank: int, size: int) -> Iterator[None]:
    """Run a test whose class starts no ranks any more. All of it runs on every rank."""
    original = item.obj

    @functools.wraps(original)
    def body(case: Any) -> None:
        __tracebackhide__ = True
        try:
            original()
        except SystemExit as error:
            if (reason := harness_classes.skip_reason(error)) is None:
                raise
            raise SkipTest(reason) from None

    folder = item.stash[SHARED_TMP]
    if folder is not None:
        folder.mkdir(mode=0o700, exist_ok=True)
    item.obj = MethodType(body, item.instance)  # Before 8.2, pytest finds the instance there.
    try:
        with harness_classes.as_one_rank(
            item.cls, rank, size, str(folder / "store") if folder else ""
        ):
            yield
    finally:
        item.obj = original


@contextmanager
def _driving(item: pytest.Function, group: GroupHandle) -> Iterator[None]:
    """Within the block, make the item's body run on ranks, and its `setUp` start none."""
    cls, name = item.cls, item.originalname
    is_sized = any("world_size" in marker.kwargs for marker in item.iter_markers("ddp"))

    @functools.wraps(item.obj)  # unittest reads its skips and expected failures from the function.
    def body(case: Any) -> None:
        __tracebackhide__ = True
        size = int(case.world_size)
        with tempfile.TemporaryDirectory() as folder:
            file_name = getattr(case, "file_name", None) or os.path.join(folder, "store")
            _run_on_ranks(case, name, group.using(world_size=size), file_name)

    original, item.obj = item.obj, MethodType(body, item.instance)
    with ExitStack() as stack:
        stack.callback(setattr, item, "obj", original)
        stack.enter_context(harness_classes.starting_no_processes(cls))
        if is_sized or harness_classes.counts_devices(cls):
            stack.enter_context(mock.patch.object(cls, "world_size", group.world_size))
        yield


def _run_on_ranks(case: Any, name: str, group: GroupHandle, file_name: str) -> None:
    __tracebackhide__ = True
    try:
        group.run(_in_rank, type(case), name, group.world_size, file_name)
    except RankError as error:
        if not _is_foreseen(error, case, name):
            raise
    else:
        if code := harness_classes.expected_exit_code(case, name):
            pytest.fail(f"the class expects this test's ranks to exit with code {code}; none did")


def _is_foreseen(error: RankError, case: Any, name: str) -> bool:
    """Say whether the ranks have only crashed or exited, in a test that is listed for that."""
    messages = {rank: failure.message for rank, failure in error.failures.items()}
    exits = all(
        text.startswith(("died of", "exited with", "SystemExit")) for text in messages.values()
    )
    if not (exits and harness_classes.ignores_exit_codes(case, name)):
        return False
    code = harness_classes.expected_exit_code(case, name)
    # Rank 0 is the one that counts, unless it was stopped because another had exited first.
    decisive = messages.get(0, messages[error.rank])
    return code is None or decisive in (describe_exit(code), f"SystemExit: {code}")


def _in_rank(cls: type, name: str, size: int, file_name: str) -> None:
    __tracebackhide__ = True
    reason = harness_classes.run_body(cls, name, int(os.environ["RANK"]), size, file_name)
    if reason is not None:
        pytest.skip(reason)  # This also frees the ranks that wait for this one.
