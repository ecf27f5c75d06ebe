"""Repeating the distributed model's steps in a world of one rank, and measuring the gaps.

Before every step the reference takes the weights that the distributed model had. So rounding errors
cannot grow from step to step, and the tolerance can be tight.
"""

from dataclasses import dataclass, field

from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import first_line
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap
from pytest_ddp.checks.gradients.inputs import TrialInputs
from pytest_ddp.checks.gradients.mismatches import GradientPair
from pytest_ddp.checks.gradients.model_under_test import ModelUnderTest
from pytest_ddp.checks.gradients.replica_run import ReplicaRun, ReplicaStep
from pytest_ddp.checks.single_rank_world import single_rank_world


@dataclass
class ReferenceRun:
    """What one rank's reference has shown."""

    #: The parameters, with their shapes, that only one of the two models has.
    unmatched: set[str] = field(default_factory=set)
    #: For each step that it got through, the gradients by name.
    steps: list[dict[str, GradientPair]] = field(default_factory=list)
    #: What stopped it, if anything did.
    error: Exception | None = None

    @property
    def problem(self) -> str:
        return first_line(repr(self.error), 200) if self.error is not None else ""


def run_reference(inputs: TrialInputs, replica: ReplicaRun) -> ReferenceRun:
    """Build and run the reference, with the random numbers that the distributed model drew."""
    __tracebackhide__ = True
    run, random_state = ReferenceRun(), RandomState.now()
    try:
        with single_rank_world():
            replica.random_state.restore()
            model = ModelUnderTest.build(inputs.make_model, inputs.wrap)
            shapes = {name: one.shape for name, one in model.parameters.items()}
            run.unmatched = {f"{n} {list(s)}" for n, s in shapes.items() ^ replica.shapes.items()}
            if not run.unmatched:
                model.load_buffers(replica.buffers)
                for step in replica.steps:
                    run.steps.append(_repeat(inputs, model, step))
    except Exception as error:
        run.error = error
    finally:
        random_state.restore()
    return run


def _repeat(
    inputs: TrialInputs, model: ModelUnderTest, step: ReplicaStep
) -> dict[str, GradientPair]:
    __tracebackhide__ = True
    model.load_weights(step.weights)
    step.random_state.restore()
    model.backward(inputs.reference_loss, inputs.whole_batch())
    pairs = {}
    for name, got in step.gradients.items():
        right = model.parameters[name].grad
        if got is not None or right is not None:
            gap = Gap.between(got, None if right is None else tensors.dense_view(right))
            pairs[name] = GradientPair(gap, got is None, step.unreduced_sizes[name])
    return pairs
