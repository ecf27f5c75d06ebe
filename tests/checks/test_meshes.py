"""The checks under tensor parallelism, HSDP and 2-D meshes, and with groups made beforehand."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import needs_gloo_average, with_fsdp_marked
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp import RankError
from pytest_ddp.checks import assert_matches_single_process

pytestmark = pytest.mark.ddp(backend="gloo")

BATCH = torch.arange(32.0).view(8, 4).sin()


def mlp():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def mean(model, rows):
    return model(rows).square().mean()


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})


def count_rows_by_group():
    group = dist.new_group()
    return lambda count: (all_reduce(count, group=group), count, group.size())[1:]


def count_rows_by_mesh():
    mesh = init_device_mesh("cpu", (2,))
    return lambda count: (functional.all_reduce(count, "sum", mesh), mesh.size())


def count_rows_by_name():
    group = dist.new_group()
    name = group.group_name
    return lambda count: (functional.all_reduce(count, "sum", name), dist.get_world_size(group))


@pytest.mark.parametrize("make", [count_rows_by_group, count_rows_by_mesh, count_rows_by_name])
def test_the_reference_is_alone_in_a_group_made_before(make):
    count_rows = make()

    def loss(model, rows, scaled=True):
        count, size = count_rows(torch.tensor(float(len(rows))))
        return model(rows).square().sum() / count * (size if scaled else 1)

    assert_matches_single_process(mlp, loss, BATCH)
    with pytest.raises(AssertionError, match="2 times too small"):
        assert_matches_single_process(mlp, lambda model, rows: loss(model, rows, False), BATCH)
    assert count_rows(torch.tensor(1.0)) == (2, 2)


def test_a_reference_that_still_communicates_is_refused():
    stored = dist.group.WORLD.allreduce

    def loss(model, rows):
        stored([count := torch.tensor(float(len(rows)))]).wait()
        return model(rows).square().sum() / count

    with pytest.raises(AssertionError, match="still communicated with other ranks"):
        assert_matches_single_process(mlp, loss, BATCH)


def test_a_sharded_teacher_keeps_its_peers():
    teacher = fully_shard(mlp().requires_grad_(False), mesh=init_device_mesh("cpu", (2,)))

    def errors(model, rows):
        return (model(rows) - 2 * teacher(rows)).square()

    assert_matches_single_process(mlp, lambda *given: errors(*given).mean(), BATCH)
    with pytest.raises(AssertionError, match="too small"):
        assert_matches_single_process(mlp, lambda *given: errors(*given).sum(), BATCH)


#: How to wrap a model on a mesh of two by two, and between how many ranks that splits the batch.
LAYOUTS = {
    "tensor parallel": (
        lambda model, mesh: split_layers(model, init_device_mesh("cpu", (dist.get_world_size(),))),
        1,
    ),
    "hsdp": (lambda model, mesh: fully_shard(model, mesh=mesh), 4),
    "2-d": (lambda model, mesh: fully_shard(split_layers(model, mesh["tp"]), mesh=mesh["dp"]), 2),
}


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@pytest.mark.ddp(world_size=4)
@pytest.mark.parametrize("layout", with_fsdp_marked(LAYOUTS))
def test_the_batch_is_split_between_data_parallel_ranks_only(layout):
    (wrap, parts), mesh, seen = LAYOUTS[layout], square_mesh(), set()

    def check(factor):
        def loss(model, rows):
            seen.add(len(rows))
            return mean(model, rows) * (factor if dist.get_world_size() > 1 else 1)

        assert_matches_single_process(mlp, loss, BATCH, wrap=lambda m: wrap(m, mesh), steps=2)

    check(1)
    assert seen == {8, 8 // parts}
    with pytest.raises(AssertionError, match=r"1\.001 times"):
        check(1.001)


@pytest.mark.ddp(world_size=4)
@needs_gloo_average
def test_a_wrapper_that_leaves_ranks_out_needs_data_group():
    mesh = square_mesh()
    for wrap in (
        partial(DDP, process_group=mesh.get_group("dp")),
        partial(fully_shard, mesh=mesh["dp"]),
    ):
        assert_matches_single_process(mlp, mean, BATCH, wrap=wrap, data_group=mesh.get_group("dp"))
        with pytest.raises(AssertionError, match=r"averages over ranks \d, \d only"):
            assert_matches_single_process(mlp, mean, BATCH, wrap=wrap)


def test_dtensors_caches_do_not_mix_the_two_worlds_up():
    for number in range(20):  # About one name in ten has a hash that would.
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(f"tp{number}",))
        assert_matches_single_process(
            mlp, mean, BATCH, wrap=partial(split_layers, mesh=mesh), steps=1
        )


@pytest.mark.parametrize("by_shard", [False, True])
def test_clipping(by_shard):
    mesh = init_device_mesh("cpu", (2,))

    def loss(model, rows):
        mean(model, rows).backward()
        shards = [one.grad.to_local() for one in model.parameters()]
        if by_shard:
            torch._foreach_mul_(shards, 0.1 / torch.nn.utils.get_total_norm(shards))
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def check():
        assert_matches_single_process(mlp, loss, BATCH, wrap=lambda m: fully_shard(m, mesh=mesh))

    if by_shard:
        with pytest.raises(AssertionError, match="as clipping does; it may go by the norm of this"):
            check()
    else:
        check()


def train(layout, seed_of_rank):
    model = LAYOUTS[layout][0](mlp(), square_mesh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    torch.manual_seed(seed_of_rank(dist.get_rank()))
    mean(model, torch.randn(4, 4)).backward()
    optimizer.step()


@pytest.mark.ddp(world_size=4, check_sync=True)
@pytest.mark.parametrize(
    ("layout", "seed_of_rank"),
    [("tensor parallel", lambda rank: 0), ("2-d", lambda rank: rank // 2)],
)
def test_check_sync_follows_the_replicated_parts(ddp_group, layout, seed_of_rank):
    ddp_group.run(train, layout, seed_of_rank)
    with pytest.raises(
        RankError, match=r"(?s)parameter 0\.weight differs.*the same batch"
    ) as caught:
        ddp_group.run(train, layout, lambda rank: rank)
    assert not any(word in str(caught.value) for word in ("FSDP", "DDP", "no_sync"))
