"""A plain DDP loop that logs to W&B and writes a checkpoint."""

import torch
import torch.distributed as dist
import wandb
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_ddp import checks


def make_loader(epoch):
    inputs = torch.linspace(-1, 1, 48).unsqueeze(1)
    data = TensorDataset(inputs, 3 * inputs)
    sampler = DistributedSampler(data)
    sampler.set_epoch(epoch)
    return DataLoader(data, batch_size=4, sampler=sampler)


def train(device, folder, epochs=3):
    model = DistributedDataParallel(nn.Linear(1, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    run = wandb.init(project="example") if dist.get_rank() == 0 else None
    for epoch in range(epochs):
        total = torch.zeros((), device=device)
        for inputs, targets in make_loader(epoch):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if run:
            run.log({"loss": total.item()})
    if run:
        torch.save(model.module.state_dict(), folder / "model.pt")
        run.finish()
    dist.barrier()
    return model


def test_the_data_is_shared_out(ddp):
    checks.assert_partitions(make_loader)


def test_training(ddp, ddp_tmp_path, wandb_server):
    with checks.assert_single_writer(ddp_tmp_path):
        model = train(ddp.device, ddp_tmp_path)
    checks.assert_in_sync(model)
    losses = [row["loss"] for row in wandb_server.assert_single_run().history]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
