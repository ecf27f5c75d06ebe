"""`spawn`, which takes the place of `torch.multiprocessing.spawn` in a test."""

import importlib
import re
import signal
from collections.abc import Callable, Iterable
from typing import Any

from pytest_ddp import _roles
from pytest_ddp._common.errors import RankError
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import sharing
from pytest_ddp._config.keys import CONTEXT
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
        group.run(_in_rank, fn, parcels)
    except RankError as error:
        raise _as_torchs(error) from error.__cause__ or error.__context__
    finally:
        driver.release_ranks(settings)


def _in_rank(fn: Callable[..., object], parcels: list[sharing.Parcel]) -> None:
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
