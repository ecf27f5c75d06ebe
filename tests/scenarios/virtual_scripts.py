"""A script in the usual GPU style, on virtual GPUs, and mistakes of placement in it.

A `test_broken` fails, and its docstring lists phrases of the report. A `test_sound` passes.
"""

import pytest
import torch

pytestmark = pytest.mark.ddp(device="virtual")
SCRIPT = """
import os, sys, time
import torch
import torch.distributed as dist

variant, device = sys.argv[1], torch.device("cuda", int(os.environ["LOCAL_RANK"]))
if variant == "mesh":
    dist.init_process_group(device_id=device)
    dist.barrier()
    dist.device_mesh.init_device_mesh("cuda", (2,))
else:
    if variant != "no set_device":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.compile(torch.nn.Linear(4, 4).cuda()))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(init_scale=8)
with torch.autocast("cuda"):
    loss = model(torch.randn(2, 4).pin_memory().cuda(non_blocking=True)).square().mean()
scaler.scale(loss).backward()
scaler.step(optimizer)
dist.all_reduce(torch.ones(1) if variant == "CPU metric" else loss.detach())
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "last.pt")
dist.barrier()
model.load_state_dict(torch.load("last.pt", map_location=None if variant == "load" else device))
if dist.get_rank() == 0:
    dist.send(loss.detach(), 1)
    dist.send(loss.detach(), 1)
else:
    dist.recv(loss.detach(), 0)
    time.sleep(0.3)  # Rank 0 is about to exit, with its send still buffered.
    dist.recv(loss.detach(), 0)
dist.destroy_process_group()
"""


@pytest.fixture
def run(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda variant, **settings: ddp_group.using(**settings).run_script(
        "train.py", variant, cwd=tmp_path
    )


@pytest.mark.parametrize("variant", ["set_device", "mesh"])
def test_sound_script(run, variant):
    if variant == "mesh" and torch.__version__ < "2.8":
        pytest.skip("a mesh that selects the GPU for a group made earlier needs a newer torch")
    run(variant, check_sync=True)


def test_broken_script_with_no_set_device(run):
    """Duplicate GPU; set_device(local_rank)"""
    run("no set_device")


def test_broken_script_with_a_metric_on_the_cpu(run):
    """device type cpu, in all_reduce; made at train.py:23"""
    run("CPU metric")


def test_broken_script_with_no_map_location(run):
    """[other-ranks-gpu]; cuda:0, loaded at train.py:27"""
    run("load")
