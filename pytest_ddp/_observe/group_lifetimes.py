"""Keeping the end of a Gloo group from hanging the process.

Gloo's destructor joins the group's worker threads. For a moment after each collective a worker
needs the GIL, to release the tensors. So a thread that frees the group while it holds the GIL can
wait for ever, as when a DDP model dies at the end of `main()`, after `destroy_process_group()`.
"""

from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import groups
from pytest_ddp._observe import scheduler


def free_groups_safely() -> None:
    """From now on, let no group be freed with the GIL held while a worker needs it."""
    with notices.best_effort("the safe release of Gloo's groups"):
        groups.outlive_reducers()
        groups.before_each_destruction(scheduler.let_other_threads_finish)
