"""The cost of the features that run a test or a job many times."""

import re
import statistics

from common import OURS, marked, run, write
from harnesses import TORCHRUN

NOTHING_TO_EXPLORE = """
@pytest.mark.parametrize("number", range(51))
def test_step(ddp, number):
    step()
"""
SIX_STEPS = """
import os, sys
from pathlib import Path
import torch
import torch.distributed as dist

def job(folder):
    torch.manual_seed(0)
    model, done = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if (folder / "last.pt").exists():
        weights, moments, done = torch.load(folder / "last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, 7):
        optimizer.zero_grad()
        model(torch.full((2, 4), step / 10 + dist.get_rank())).square().mean().backward()
        optimizer.step()
        if step % 2 == 0:
            if dist.get_rank() == 0:
                torch.save((model.state_dict(), optimizer.state_dict(), step), folder / "last.part")
                os.replace(folder / "last.part", folder / "last.pt")
            dist.barrier()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    job(Path(sys.argv[1]))
    dist.destroy_process_group()
"""
PREEMPTING = """
import time
import six_steps
from pytest_ddp.checks import assert_survives_preemption

@pytest.mark.parametrize("job", [six_steps.job, ["six_steps.py", "{folder}"]])
def test_job(ddp_group, job):
    start = time.perf_counter()
    assert_survives_preemption(ddp_group, job)
    print("TOOK", time.perf_counter() - start)
"""


def exploring(folder, rounds):
    """The first test pays for the start of the separate interpreters, and so is left out."""
    command = [*OURS, "--durations=0", "--durations-min=0", write(folder, "it", NOTHING_TO_EXPLORE)]
    each, whole = {}, {}
    for _ in range(rounds):
        for option in ("--ddp-strict", "--ddp-explore"):
            took, output = run(folder, [*command, option])
            phases = re.findall(r"([\d.]+)s \w+ +\S+\[[1-9]\d*\]", output)
            each.setdefault(option, []).append(sum(map(float, phases)) / 50)
            whole.setdefault(option, []).append(took)
    for name, times in (("a test", each), ("the whole process", whole)):
        plain, explored = map(statistics.median, times.values())
        print(f"{name}: {plain:.3f} s, and {explored:.3f} s explored; ratio {explored / plain:.2f}")


def preemption(folder, rounds):
    (folder / "six_steps.py").write_text(SIX_STEPS)
    launches, checks = [], []
    for number in range(rounds):
        (own := folder / f"run{number}").mkdir()
        launches.append(run(folder, [*TORCHRUN, "six_steps.py", own])[0])
        output = run(folder, [*OURS, "-s", write(folder, "it", PREEMPTING)])[1]
        checks.append([row[0] for row in marked(output, "TOOK")])
    launch = statistics.median(launches)
    print(f"one launch by torchrun: {launch:.1f} s")
    for name, times in zip(("a function", "a script"), zip(*checks, strict=True), strict=True):
        took = statistics.median(times)
        print(f"the check of {name}: {took:.1f} s, or {took / launch:.2f} launches (target 3)")
