"""A script is run, supervised and judged in an interpreter that never imports pytest."""

import json
import sys

import pytest
from harness import REPOSITORY

TRAIN = """
    import os, sys, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        forward = model.module if sys.argv[1] == "diverges" else model
        forward(torch.ones(2) * dist.get_rank()).sum().backward()
        optimizer.step()
    assert os.environ["WANDB_MODE"] == "offline"
    if sys.argv[1] == "hangs" and dist.get_rank() == 0:
        dist.barrier()
    elif sys.argv[1] == "hangs":
        breakpoint()
    print("trained")
"""
COMMAND = """
    import json, os, sys
    from contextlib import closing

    from pytest_ddp._config.settings import Settings
    from pytest_ddp._process.script_sources import ScriptSources
    from pytest_ddp._run.script_spec import RunSpec
    from pytest_ddp._run.script_spec import Script
    from pytest_ddp._run.scripts import run

    settings, seen = Settings(world_size=2, backend="gloo", check_sync=True), {}
    with closing(ScriptSources()) as sources:
        warm = RunSpec(settings, sources=sources, may_fork=True)
        for mode, spec in {"sound": RunSpec(settings), "diverges": warm, "hangs": warm}.items():
            processes, result = run(Script(["train.py", mode], {}, os.getcwd()), spec)
            seen[mode] = {
                "status": result.verdict.status,
                "causes": " ".join(cause.headline for cause in result.verdict.causes),
                "steps": [len(rank.steps) for rank in result.trace.ranks],
                "output": [process.stdout for process in processes],
            }
    assert not {"pytest", "_pytest", "pluggy"} & sys.modules.keys()
    print(json.dumps(seen))
"""


@pytest.mark.slow
def test_a_plain_interpreter_gets_a_verdict_and_a_trace(project):
    project.write("train.py", TRAIN)
    command = project.write("command.py", COMMAND)
    run = project.command(sys.executable, command, env={"PYTHONPATH": str(REPOSITORY)})
    assert run.returncode == 0, run.stdout
    seen = json.loads(run.stdout.splitlines()[-1])
    assert seen["sound"] == {
        "status": "passed",
        "causes": "",
        "steps": [3, 3],
        "output": ["trained\n"] * 2,
    }
    assert seen["diverges"]["status"] == seen["hangs"]["status"] == "failed"
    assert "[replicas-differ]" in seen["diverges"]["causes"]
    assert "no terminal for a debugger" in seen["hangs"]["causes"]
