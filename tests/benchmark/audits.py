"""Whole audits and later launches of scripts as people write them, and of larger jobs."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import ENVIRON, OURS, TIMEOUT, WORKLOAD, family_pss, marked, run, write
from harnesses import LAUNCHING, SCRIPT_BODY, TORCHRUN
from reruns import SIX_STEPS

AUDIT = [sys.executable, "-m", "pytest_ddp", "audit"]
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
        took, output = run(project, [*AUDIT, *command])
        print(output.splitlines()[-1])
        print(f"{name}: torchrun {launch:.1f} s, the audit {took:.1f} s; ratio {took / launch:.1f}")


#: Each begins with something that is no import of a known library.
LATE_IMPORTS = {
    "Lightning": "import lightning",
    "transformers": "from transformers import Trainer",
    "accelerate": "from accelerate import Accelerator",
}


def later_launches(folder, rounds):
    for number, (name, statement) in enumerate(LATE_IMPORTS.items()):
        (own := folder / str(number)).mkdir()
        workload = WORKLOAD.replace("import pytest\n", "")
        script = f"import psutil\nprint(psutil.cpu_count())\n{statement}{workload}{SCRIPT_BODY}"
        (own / "train.py").write_text(script)
        launches = (run(own, [*TORCHRUN, "train.py"])[0] for _ in range(min(rounds, 3)))
        theirs = statistics.median(launches)
        output = run(own, [*OURS, "-s", write(own, "it", LAUNCHING.format(count=2 + rounds))])[1]
        first, second, *later = (row[0] for row in marked(output, "LAUNCHED"))
        ours = statistics.median(later)
        print(
            f"{name}: torchrun {theirs:.1f} s; run_script {first:.1f} s, {second:.1f} s, and then "
            f"{ours:.2f} s; ratio {ours / theirs:.2f} (target 0.15)"
        )


SCALABLE = """
import os, sys
import torch
import torch.distributed as dist

steps, files = map(int, sys.argv[1:3])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data, done = torch.randn(steps + 1, 120, 4), 0
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
if os.path.exists("last"):
    parts = [torch.load(f"last/part-{number}.pt") for number in range(files)]
    weights, moments, done = parts[-1]
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(done + 1, steps + 1):
    optimizer.zero_grad()
    model(data[step, rank::size]).square().mean().backward()
    optimizer.step()
    if step % 2 == 0:
        if rank == 0:
            os.makedirs(f"step-{step}", exist_ok=True)
            for number in range(files):
                state = model.state_dict(), optimizer.state_dict(), step
                torch.save(state, f"step-{step}/part-{number}.pt")
            os.symlink(f"step-{step}", link := f"link-{os.getpid()}")
            os.replace(link, "last")
        dist.barrier()
dist.destroy_process_group()
"""
#: The steps, the files of each checkpoint, and the ranks.
SIZES = {"usual": (6, 1, 2), "steps": (60, 1, 2), "files": (6, 10, 2), "ranks": (6, 1, 20)}


def ten_times(folder, rounds):
    (folder / "train.py").write_text(SCALABLE)
    usual = None
    for name, (steps, files, ranks) in SIZES.items():
        command = [*AUDIT, f"--world-size={ranks}", "train.py", str(steps), str(files)]
        took, peak = with_peak_memory(folder, command)
        usual = usual or (took, peak)
        print(
            f"{name}: {took:.0f} s, {peak:.0f} MB; {took / usual[0]:.1f}x, {peak / usual[1]:.1f}x"
        )


def with_peak_memory(folder, command):
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=folder, env=ENVIRON, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and time.perf_counter() < start + TIMEOUT:
            peak = max(peak, family_pss(process.pid))
            time.sleep(1)
        process.terminate()
    assert process.returncode == 0
    return time.perf_counter() - start, peak
