"""After a resume from a checkpoint older than the run's last step, W&B drops the repeated steps.

For those steps, the run then shows the losses of the attempt that crashed, and not those of the
training that went on.
"""

import pytest
import wandb

from pytest_ddp import RegressionCase, WandbServer

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/allenai/tango/issues/152", package="wandb", affected=">=0.22"
)

#: The steps of two attempts. The first crashes after step 4, with a checkpoint from step 2.
ATTEMPTS = range(5), range(3, 7)


def steps_logged_after_the_resume(server: WandbServer, *, own_axis: bool) -> list[int]:
    """Log both attempts to one run, and return the steps of the second that reached the server.

    With `own_axis`, the step is logged as a metric instead of being passed as `step=`.
    """
    for attempt, steps in enumerate(ATTEMPTS):
        with wandb.init(id="training", resume="allow") as run:
            if own_axis:
                run.define_metric("*", step_metric="train_step")
            for step in steps:
                run.log({"train_step": step, "attempt": attempt}, step=None if own_axis else step)
    return [row["train_step"] for row in server.assert_single_run().history if row["attempt"]]


def test_repeated_steps_are_dropped(ddp_case: RegressionCase, wandb_server: WandbServer) -> None:
    logged = steps_logged_after_the_resume(wandb_server, own_axis=False)
    with ddp_case.reproduces(AssertionError, match=r"only \[5, 6\] arrived"):
        assert logged == list(ATTEMPTS[1]), f"only {logged} arrived"


def test_remedy_is_a_step_axis_of_ones_own(wandb_server: WandbServer) -> None:
    assert steps_logged_after_the_resume(wandb_server, own_axis=True) == list(ATTEMPTS[1])
