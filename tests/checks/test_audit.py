"""The audit of real jobs. `test_docs.py` has whole ones, and `tests/unit` the command's options."""

import json
import sys

import pytest
from harness import REPOSITORY

pytestmark = pytest.mark.slow

SPAWNS = """
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        wrapper.module(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()
        open("log.txt", "w").close()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


def test_scenarios(project):
    project.add("audits").run("--ddp-strict").expect_all_passed()


def test_the_command_on_an_endless_script_that_starts_its_own_ranks(project):
    project.write("train.py", SPAWNS)
    log = project.write("log.txt", "mine")
    options = "--only=sync", "--json=found.json", "--html=report.html"
    command = sys.executable, "-m", "pytest_ddp", "audit", *options, "python", "train.py"
    run = project.command(*command, env={"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": ""})
    assert run.returncode == 1, run.stdout
    (finding,) = json.loads((project.path / "found.json").read_text())["findings"]
    assert (finding["code"], finding["severity"]) == ("replicas-differ", "error")
    assert finding["replay"] == "pytest-ddp audit --only=sync python train.py"
    assert f"::error file=train.py,line={finding['where'].removeprefix('train.py:')}," in run.stdout
    assert "replicas-differ" in (project.path / "report.html").read_text()
    left = {path.name for path in project.path.iterdir()}
    assert left == {"found.json", "log.txt", "pytest.ini", "report.html", "train.py"}
    assert log.read_text() == "mine"


JOBS = {"finetune.py": "--output-dir", "classifier.py": "--out"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "bug", "phrase"),
    [
        ("finetune.py", "", ""),
        ("finetune.py", "loss", "[wrong-gradient]"),
        ("finetune.py", "stop", "rank 0 evaluated once more"),
        ("finetune.py", "race", "[file-race]"),
        ("classifier.py", "", ""),
        ("classifier.py", "metric", "(classifier.py:77"),
        ("classifier.py", "schedule", "the schedule's total_steps is 12"),
        ("classifier.py", "ema", "the resume lost an EMA"),
    ],
)
def test_scripts_of_the_common_trainers(project, script, bug, phrase):
    pytest.importorskip("peft" if script == "finetune.py" else "lightning")
    words = (
        REPOSITORY / "tests/data/jobs" / script,
        JOBS[script],
        "out",
        *["--bug", bug] * bool(bug),
    )
    run = project.command(sys.executable, "-m", "pytest_ddp", "audit", *words)
    assert run.returncode == bool(bug), run.stdout
    assert phrase in run.stdout
