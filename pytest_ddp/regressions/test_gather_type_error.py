"""DataParallel's gather raises TypeError on plain numbers in a step's output.

gather treats whatever is not a tensor, a dict or None as a sequence to zip. The report's "zip
argument #1 must support iteration" is how Python 3.7 worded the same error.
"""

from typing import Any

import pytest
import torch
from hypothesis import example, given, settings

from pytest_ddp import RegressionCase
from pytest_ddp.checks import assert_gatherable
from pytest_ddp.strategies import ReplicaOutputs, model_outputs

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/Lightning-AI/pytorch-lightning/issues/1861",
    package="torch",
    affected="2.13",
)

LOGS = {"loss": "0-dim tensor", "accuracy": "float", "samples": "int"}
#: This is the output of the reporter's training step.
REPORTED = ReplicaOutputs({"loss": "0-dim tensor", "log": LOGS, "progress_bar": LOGS})
KINDS = ["tensor", "0-dim tensor", "int", "float", "bool", "dict", "list", "tuple"]
affected = model_outputs(KINDS).filter(lambda outputs: outputs.expected.error is TypeError)
seeded = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def as_tensors(output: Any, device: str) -> Any:
    """Turn every number in a nested output into a tensor. This is the remedy."""
    if isinstance(output, dict):
        return {key: as_tensors(value, device) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return type(output)(as_tensors(item, device) for item in output)
    return torch.as_tensor(output, device=device)


@seeded
@given(outputs=affected)
@example(outputs=REPORTED)
def test_a_number_in_the_output_raises(ddp_case: RegressionCase, outputs: ReplicaOutputs) -> None:
    with ddp_case.reproduces(TypeError, match="'(int|float|bool)' object is not iterable"):
        outputs.run(gpus=torch.cuda.device_count() >= 2)
    with pytest.raises(AssertionError, match="not a tensor"):
        assert_gatherable(outputs.build()[0])


@seeded
@given(outputs=affected)
@example(outputs=REPORTED)
def test_remedy_is_to_return_tensors(outputs: ReplicaOutputs) -> None:
    gpus = torch.cuda.device_count() >= 2
    gathered = outputs.run(lambda output: as_tensors(output, "cuda" if gpus else "cpu"), gpus=gpus)
    assert_gatherable(gathered)
