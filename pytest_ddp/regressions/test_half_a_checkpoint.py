"""The Trainer resumes from the newest checkpoint's folder, even if a kill has left it unfinished.

The job is a script, so that transformers is imported once for all of its runs. It has one rank,
whatever `--ddp-world-size` says.
"""

from pathlib import Path

import pytest

from pytest_ddp import GroupHandle, RegressionCase
from pytest_ddp.checks import assert_survives_preemption

pytestmark = [
    pytest.mark.ddp(world_size=1, device="cpu"),
    pytest.mark.ddp_case(
        report="https://github.com/huggingface/transformers/issues/35525",
        package="transformers",
        affected=">=5,<6",
    ),
]

TRAIN = """
import json
import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Linear):
    def forward(self, rows):
        return {"loss": super().forward(rows).square().mean()}


def is_whole(checkpoint):
    try:  # The Trainer writes this file last.
        return bool(json.loads((checkpoint / "trainer_state.json").read_text()))
    except (OSError, ValueError):
        return False


folder = Path(sys.argv[1])
latest = get_last_checkpoint(folder)
if "--whole-only" in sys.argv:
    latest = max(map(str, filter(is_whole, folder.glob("checkpoint-*"))), default=None)
torch.manual_seed(0)
arguments = TrainingArguments(
    folder,
    max_steps=2,
    save_steps=1,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    use_cpu=True,
    report_to="none",
)
trainer = Trainer(Model(2, 1), arguments, train_dataset=[{"rows": torch.ones(2)}] * 16)
if not (latest or "").endswith("-2"):
    trainer.train(resume_from_checkpoint=latest)
"""


@pytest.fixture
def script(tmp_path: Path) -> Path:
    pytest.importorskip("accelerate")
    (path := tmp_path / "train.py").write_text(TRAIN)
    return path


def test_the_newest_folder_is_taken_for_whole(
    ddp_group: GroupHandle, ddp_case: RegressionCase, script: Path
) -> None:
    with ddp_case.reproduces(AssertionError, match="Can't find a valid checkpoint"):
        assert_survives_preemption(ddp_group, [script, "{folder}"])


def test_remedy_is_to_skip_unfinished_ones(ddp_group: GroupHandle, script: Path) -> None:
    assert_survives_preemption(ddp_group, [script, "{folder}", "--whole-only"])
