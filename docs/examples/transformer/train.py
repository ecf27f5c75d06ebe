"""Train a small transformer with FSDP2 and tensor parallelism, under any launcher."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

WORDS, LENGTH, WIDTH, HEAD, GLOBAL_BATCH = 32, 8, 16, 4, 8


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        state = self.words(tokens) + self.places(torch.arange(LENGTH))
        normed, layers = self.norm(state), (self.query, self.key, self.value)
        heads = [layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in layers]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        state = state + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        state = state + self.dropout(self.down(functional.gelu(self.up(self.norm(state)))))
        return self.head(self.norm(state))


def distribute(model, mesh):
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("mix", "down")}
    for name in ("words", "places", "head"):
        plan[name] = ColwiseParallel(output_layouts=Replicate())
    if mesh["tensor"].size() > 1:
        parallelize_module(model, mesh["tensor"], plan)
    return fully_shard(model, mesh=mesh["data"])


def state_of(model, optimizer, epoch):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "epoch": epoch}


def resume(model, optimizer, out):
    """Load the newest checkpoint that is whole, and return the number of epochs that it has."""
    saved = [int(path.parent.name) for path in out.glob("*/.metadata")]
    if saved:
        dcp.load(state := state_of(model, optimizer, 0), checkpoint_id=out / str(max(saved)))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    dist.barrier()  # No rank saves before all have looked.
    return max(saved, default=0)


def main(args):
    size = dist.get_world_size()
    tensor_size = min(args.tensor_parallel, size)
    shape = size // tensor_size, tensor_size
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    data_rank, data_size = mesh["data"].get_local_rank(), mesh["data"].size()

    torch.manual_seed(0)  # All ranks build the same model, and the same made-up texts.
    model = distribute(Transformer(args.dropout), mesh)
    texts = torch.randint(WORDS, (2 * GLOBAL_BATCH, LENGTH + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    sampler = DistributedSampler(texts, num_replicas=data_size, rank=data_rank)
    loader = DataLoader(texts, GLOBAL_BATCH // data_size, sampler=sampler)

    for epoch in range(resume(model, optimizer, args.out), args.epochs):
        sampler.set_epoch(epoch)
        # Dropout differs between data-parallel ranks, and agrees between tensor-parallel ones.
        torch.manual_seed(epoch * data_size + data_rank)
        for batch in loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        if epoch + 1 < args.epochs:
            dcp.save(state_of(model, optimizer, epoch + 1), checkpoint_id=args.out / str(epoch + 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--tensor-parallel", type=int, default=2)
    dist.init_process_group("gloo")
    main(parser.parse_args())
    dist.barrier()
    dist.destroy_process_group()
