"""Starting, in a rank, the checks that watch the user's code while it runs unchanged."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from pytest_ddp._compat import notices

_NO_GROUP = (
    "the code never made a process group; let every rank get as far as init_process_group, and "
    "train"
)
Cancel = Callable[[], None]


@contextmanager
def watching(checks: Mapping[str, str]) -> Iterator[Cancel]:
    """Run the block under these of `Settings.checks`. It yields a function that cancels them.

    Each is imported only if it is asked for.
    """
    __tracebackhide__ = True
    cancellers: list[Cancel] = []

    def cancel_all() -> None:
        for cancel in cancellers:
            cancel()

    with ExitStack() as stack:
        if on_loops := {
            name: checks[name] for name in ("check_data", "check_rng") if name in checks
        }:
            from pytest_ddp.checks.loops.monitor import watching_loops

            cancellers.append(stack.enter_context(_guarded(on_loops, watching_loops(on_loops))))
        if "check_sync" in checks:
            from pytest_ddp.checks.monitor import watching_replicas

            replicas = watching_replicas(checks["check_sync"])
            cancellers.append(stack.enter_context(_guarded(["check_sync"], replicas)))
        if "same_training" in checks:
            from pytest_ddp.checks.training.in_rank import recording_training

            stack.enter_context(recording_training(checks["same_training"]))
        yield cancel_all


@contextmanager
def _guarded(checks: Collection[str], watcher: AbstractContextManager[Cancel]) -> Iterator[Cancel]:
    """Run the block under the watcher, whose own errors must not pass for the block's."""
    __tracebackhide__ = True
    import torch.distributed as dist

    from pytest_ddp._compat.torch.groups import groups_made

    with ExitStack() as stack:
        had_group, made_before = dist.is_initialized(), groups_made()
        cancel: Cancel = _do_nothing
        with _turning_off(checks):
            cancel = stack.enter_context(watcher)
        yield cancel
        if not (had_group or dist.is_initialized() or groups_made() > made_before):
            for check in checks:
                notices.note("idle", _NO_GROUP, setting=check)
        with _turning_off(checks):
            stack.close()


def _do_nothing() -> None:
    """Stand in for the canceller of a watcher that has not started."""


@contextmanager
def _turning_off(checks: Collection[str]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except (AssertionError, Warning):  # A finding, or a warning that a filter makes an error.
        raise
    except Exception as error:
        for check in checks:
            notices.turn_off_check(check, error)
