"""What only real GPUs can show. Every test here skips without them."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import RankError
from pytest_ddp.checks import assert_in_sync, assert_matches_single_process

pytestmark = pytest.mark.ddp(backend="nccl")


def total(value=1.0, dtype=torch.float32, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor := torch.tensor([value], dtype=dtype, device="cuda"), op)
    return tensor.item()


def test_each_rank_is_bound_to_its_gpu(ddp):
    assert (dist.get_backend(), torch.cuda.current_device()) == ("nccl", ddp.device.index)
    assert total() == ddp.world_size


@pytest.mark.ddp(backend="gloo", device="cuda")
def test_gloo_takes_cuda_tensors(ddp):
    assert (dist.get_backend(), ddp.device.type, total()) == ("gloo", "cuda", ddp.world_size)


@pytest.mark.ddp(check_sync=True)
def test_checks(ddp):
    model = DistributedDataParallel(torch.nn.Linear(2, 1).to(ddp.device))
    model(torch.randn(2, device=ddp.device)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_in_sync(model)
    batch = torch.randn(4 * ddp.world_size, 2)
    assert_matches_single_process(lambda: torch.nn.Linear(2, 1), lambda m, b: m(b).mean(), batch)


@pytest.mark.filterwarnings("error")
def test_a_barrier_gives_no_warning():
    dist.barrier()


@pytest.mark.ddp(backend="gloo", device="cpu")
def test_ranks_on_the_cpu_see_no_gpu():
    assert not torch.cuda.is_available()


def test_tensors_arrive_on_the_readers_device(ddp):
    assert {one.device for one in ddp.gather(torch.ones(1, device=ddp.device))} == {ddp.device}


def test_results_arrive_on_the_cpu(ddp_group):
    assert all(one.is_cpu for one in ddp_group.run(lambda: torch.ones(1, device="cuda")))


@pytest.mark.parametrize("turn", range(2))
def test_a_stream_does_not_outlast_its_test(turn):
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.set_stream(torch.cuda.Stream())


def bad_index():
    torch.ones(1, device="cuda")[torch.tensor([5 * dist.get_rank()], device="cuda")]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: dist.get_rank() or total(), "left the function while rank 0 waited in all_reduce"),
        (lambda: total(dtype=torch.int32 if dist.get_rank() else torch.float32), "disagree"),
        (lambda: total(1 / dist.get_rank()), "rank 0: ZeroDivisionError"),
        (lambda: torch.empty(1 << 50, device="cuda"), "out of memory"),
        (bad_index, "device-side assert"),
        (lambda: dist.all_reduce(torch.ones(1)), "device type cpu"),
    ],
)
def test_a_fault_is_named_and_the_next_group_is_sound(ddp_group, fault, message):
    with pytest.raises(RankError, match=message):
        ddp_group.using(timeout=120).run(fault)
    assert set(ddp_group.run(total)) == {ddp_group.world_size}


def test_collection_may_initialise_cuda_and_ranks_may_share_a_gpu(ddp_group, project):
    ddp_group.using(world_size=1).run(int)  # Skips without a GPU.
    project.write(
        "test_it.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
        def test_it(ddp):
            dist.all_reduce(tensor := torch.ones(1, device=ddp.device))
            assert (tensor.item(), ddp.device.type) == (3, "cuda")
        """,
    )
    leases = f"--ddp-lease-dir={project.path / 'leases'}"
    project.run("--ddp-share-gpu", "--ddp-world-size=3", leases).expect_all_passed()
