"""Starting, in a rank, the checks that watch the user's code while it runs unchanged."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def watching(checks: Mapping[str, str]) -> Iterator[Callable[[], None]]:
    """Run the block under these of `Settings.checks`. It yields a function that cancels them.

    Each is imported only if it is asked for.
    """
    __tracebackhide__ = True
    cancellers: list[Callable[[], None]] = []

    def cancel_all() -> None:
        for cancel in cancellers:
            cancel()

    with ExitStack() as stack:
        if on_loops := {
            name: checks[name] for name in ("check_data", "check_rng") if name in checks
        }:
            from pytest_ddp.checks.loops.monitor import watching_loops

            cancellers.append(stack.enter_context(watching_loops(on_loops)))
        if "check_sync" in checks:
            from pytest_ddp.checks.monitor import watching_replicas

            cancellers.append(stack.enter_context(watching_replicas(checks["check_sync"])))
        if "same_training" in checks:
            from pytest_ddp.checks.training.in_rank import recording_training

            stack.enter_context(recording_training(checks["same_training"]))
        yield cancel_all
