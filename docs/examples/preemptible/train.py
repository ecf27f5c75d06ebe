"""A job that can be killed at any moment, and started again with the same command."""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=4)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
checkpoint, done = args.out / "last.pt", 0

if checkpoint.exists():
    state = torch.load(checkpoint)
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

# The handler only takes note. Ranks get the signal at different times, and must stop together.
signals = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

for step in range(done + 1, args.steps + 1):
    # The global batch depends on the step alone, so any number of ranks can go on from here.
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    model(batch[rank::world_size]).square().mean().backward()
    optimizer.step()

    stopping = torch.tensor(len(signals))
    dist.all_reduce(stopping)
    if (stopping or step % 2 == 0) and rank == 0:
        state = {
            "model": model.module.state_dict(),
            "optimizer": optimizer.state_dict(),
            "step": step,
        }
        torch.save(state, args.out / "last.part")
        os.replace(args.out / "last.part", checkpoint)  # The old one stays whole until here.
    if stopping:
        break

dist.barrier()
dist.destroy_process_group()
sys.exit(143 if signals and step < args.steps else 0)
