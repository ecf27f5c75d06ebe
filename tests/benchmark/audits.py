"""A whole audit, and a later launch, of scripts as people write them, against torchrun."""

import shutil
import statistics
import sys
from pathlib import Path

from common import run
from harnesses import TORCHRUN
from reruns import SIX_STEPS

JOBS = Path(__file__).parents[1] / "data" / "jobs"
COMMANDS = {
    "a plain script": ["six_steps.py", "."],
    "Trainer": ["finetune.py", "--output-dir", "out"],
    "Lightning": ["classifier.py", "--out", "out"],
}


def with_scripts(folder):
    shutil.copytree(JOBS, folder)
    (folder / "six_steps.py").write_text(SIX_STEPS)
    return folder


def by_torchrun(folder, command, rounds):
    """Each launch has a new folder, so that it does not resume."""
    folders = (with_scripts(folder / f"{command[0]}-{number}") for number in range(rounds))
    return statistics.median(run(own, [*TORCHRUN, *command])[0] for own in folders)


def whole_audits(folder, rounds):
    project = with_scripts(folder / "project")
    for name, command in COMMANDS.items():
        launch = by_torchrun(folder, command, min(rounds, 3))
        took = run(project, [sys.executable, "-m", "pytest_ddp", "audit", *command])[0]
        print(f"{name}: torchrun {launch:.1f} s, the audit {took:.1f} s; ratio {took / launch:.1f}")
