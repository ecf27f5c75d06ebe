"""Fits a small network, and goes on from its checkpoint if there is one. It has three bugs."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=64, help="for each GPU")
parser.add_argument("--samples", type=int, default=100_000)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
data = TensorDataset(torch.randn(args.samples, 8), torch.randn(args.samples, 1))
loader = DataLoader(data, args.batch_size, sampler=DistributedSampler(data))
network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(network.cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
steps = args.epochs * len(data) // args.batch_size
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

parts, done = {"model": model, "schedule": schedule, "optimizer": optimizer}, 0
if os.path.exists("last.pt"):
    state, done = torch.load("last.pt", map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(state[name])

for epoch in range(done, args.epochs):
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs.cuda()), targets.cuda()).backward()
        optimizer.step()
        schedule.step()
    if dist.get_rank() == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save((state, epoch + 1), "last.pt")

dist.destroy_process_group()
