"""What a runner with one GPU, or with several, must be able to run. Every test here passes."""

import os

import pytest
import torch
import torch.distributed as dist

from pytest_ddp import RankError

#: As pytest's own process has counted them. Asking CUDA also makes ranks collect again.
GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
SCRIPT = """
import os, torch, torch.distributed as dist

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", local_rank))
model = torch.nn.Linear(2, 1).to(f"cuda:{local_rank}")
model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[local_rank])
model(torch.ones(2).cuda(local_rank)).backward()
dist.barrier(device_ids=[local_rank])
print(dist.get_rank(), int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[local_rank]))
dist.destroy_process_group()
"""


@pytest.mark.parametrize("size", [2, 4])
def test_a_script_that_takes_the_gpu_of_its_local_rank(ddp_group, tmp_path, size):
    (tmp_path / "train.py").write_text(SCRIPT)
    results = ddp_group.using(world_size=size).run_script(tmp_path / "train.py")
    assert [own.stdout for own in results] == [f"{n} {n % GPUS}\n" for n in range(size)]


def test_ranks_keep_their_state_beside_a_script_and_other_ranks(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    ddp_group.run(lambda: os.environ.update(KEPT="yes"))
    ddp_group.run_script(tmp_path / "train.py")
    assert ddp_group.using(world_size=1).run(os.getenv, "KEPT") == [None]
    assert ddp_group.run(os.getenv, "KEPT") == ["yes", "yes"]


@pytest.mark.parametrize("count", [count for count in (1, 2, 8) if count <= GPUS])
def test_a_parameter_for_each_number_of_gpus(ddp, count):
    assert torch.cuda.device_count() == min(2, int(os.environ["REHEARSED_GPUS"]))
    dist.all_reduce(total := torch.ones(1, device=ddp.device))
    assert total == 2


def test_an_unbatched_irecv_first_is_a_deadlock(ddp_group):
    def exchange():
        got, peer = torch.zeros(1, device="cuda"), 1 - dist.get_rank()
        for source in (0, 1):  # The first message each way connects the two.
            (dist.recv if source == peer else dist.send)(got, peer)
        for work in [dist.irecv(got, peer), dist.isend(got + 1, peer)]:
            work.wait()

    with pytest.raises(RankError, match=r"(?s)deadlock.*each rank's send stands behind its irecv"):
        ddp_group.run(exchange)


def test_a_coalesced_exchange_is_waited_for(ddp):
    got, peer = torch.zeros(1, device=ddp.device), 1 - ddp.rank
    with dist._coalescing_manager(device=ddp.device, async_ops=True) as manager:
        dist.irecv(got, peer)
        dist.isend(torch.ones_like(got), peer)
    manager.wait()
    assert got == 1


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs a newer torch")
@pytest.mark.ddp(init=False)
def test_the_names_of_torch_2_14(ddp):
    dist.init_process_group("nccl2")
    whole = torch.zeros(2, 1, device=ddp.device) if ddp.rank == 1 else None
    dist.gather_single(torch.full([1], ddp.rank + 1.0, device=ddp.device), whole, dst=1)
    assert whole is None or whole.tolist() == [[1], [2]]
    dist.destroy_process_group()
