"""Scripts that start their own ranks, and scripts that leave for want of GPUs.

Most cases fork their ranks, since a spawned rank takes seconds to import torch.
"""

import socket

import psutil
import pytest

from pytest_ddp import Fault, Job, RankError
from pytest_ddp._rules.hints import says_it_lacks_gpus
from pytest_ddp.checks import assert_same_training

pytestmark = pytest.mark.ddp(device="cpu", world_size=2)

TRAIN = """
import os, signal, subprocess, sys
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

how, mode, size, port = *sys.argv[1:3], int(sys.argv[3]), sys.argv[4]

def main(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port)
    if mode == "ports":
        os.environ["MASTER_PORT"] = str(int(port) - rank)
    torch.manual_seed(0)
    model, samples = torch.nn.Linear(2, 1), torch.arange(16.0).view(8, 2) / 9
    sampler = torch.utils.data.DistributedSampler(samples, size, rank, shuffle=False)
    sampler = None if mode == "unsplit" else sampler
    loader = torch.utils.data.DataLoader(samples, 4 // size, sampler=sampler, num_workers=1)
    if (mode, rank) == ("early", 1):
        raise KeyError("too early")
    store = dist.TCPStore("localhost", int(port), size, rank == 0) if mode == "store" else None
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    print("rank", rank, "is", os.getpid())
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        optimizer.zero_grad()
        (model.module if mode == "unsynced" else model)(batch).square().mean().backward()
        optimizer.step()
    if (mode, rank) == ("raises", 1):
        raise ValueError("no good")
    if (mode, rank) == ("killed", 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if mode == "deadlock":
        dist.recv(torch.ones(1), 1 - rank)
    dist.barrier()
    dist.destroy_process_group()
    if (mode, rank) == ("exits", 1):
        sys.exit(3)

if __name__ == "__main__":
    if mode.startswith("gpus"):
        print("Unable to find 2 GPUs. Exiting.")
        sys.exit(int(mode[4:]))
    if how == "subprocess":  # As Lightning does, which does not wait for its children either.
        if "LOCAL_RANK" not in os.environ:
            subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "LOCAL_RANK": "1"})
        main(int(os.environ.get("LOCAL_RANK", 0)))
    elif how == "process":
        for rank in range(size):
            mp.get_context("fork").Process(target=main, args=(rank,)).start()
    elif how == "fork":
        for mode in mode.split(","):
            mp.start_processes(main, nprocs=size, start_method="fork")
    if mode == "afterwards":
        raise OSError("no good")
"""


@pytest.fixture
def command(tmp_path):
    """The script's port is taken, as it would be by a test that runs beside this one."""
    (tmp_path / "train.py").write_text(TRAIN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        yield lambda how, mode, size=2: [tmp_path / "train.py", how, mode, size, port]


def test_each_set_of_ranks_is_followed_and_ends_with_the_script(ddp_group, command):
    checked = ddp_group.using(check_sync=True, check_data=True)
    results = checked.run_script(*command("fork", "sound,store"), own_ranks=True)
    for rank, result in enumerate(results):
        lines = [line.split() for line in result.stdout.splitlines()]
        assert [line[1] for line in lines] == [str(rank)] * 2
        assert not any(psutil.pid_exists(int(line[3])) for line in lines)
        assert result.returncode == 0


@pytest.mark.parametrize(
    ("how", "mode", "expected"),
    [
        ("fork", "raises", r"^rank 1: ValueError: no good"),
        ("fork", "killed", r"^rank 1: died of SIGKILL"),
        ("fork", "deadlock", r"^deadlock, .* rank 0 in recv"),
        ("fork", "unsplit", r"\[same-samples\]"),
        ("fork", "sound,unsynced", r"\[replicas-differ\]"),
        ("fork", "afterwards", r"OSError: no good \(in the process that starts the ranks\)"),
        ("process", "early", r"^rank 1: KeyError: 'too early' \(before init_process_group\)"),
        ("subprocess", "exits", r"^rank 1: exited with code 3"),
        ("fork", "ports", r"would never meet: rank \d looks for the others at port"),
        ("not at all", "sound", "started no ranks"),
    ],
)
def test_a_fault_is_reported_as_its_ranks(ddp_group, command, how, mode, expected):
    checked = ddp_group.using(check_sync=True, check_data=True)
    with pytest.raises(RankError, match=expected):
        checked.run_script(*command(how, mode), own_ranks=True)


def test_a_wrong_start_names_its_remedy(ddp_group, command):
    with pytest.raises(RankError, match="started 4 ranks, and the test's world size is 2"):
        ddp_group.run_script(*command("fork", "sound", 4), own_ranks=True)
    with pytest.raises(RankError, match="Pass own_ranks=True"):
        ddp_group.run_script(*command("fork", "sound"))
    with pytest.raises(ValueError, match="leave out nodes="):
        ddp_group.using(nodes=2).run_script(*command("fork", "sound"), own_ranks=True)
    with pytest.raises(ValueError, match="for a script"):
        Job(print, own_ranks=True)


def test_a_fault_is_injected_into_its_rank(ddp_group, command):
    signalled = ddp_group.using(inject=Fault("SIGUSR1", step=2, rank=1))
    with pytest.raises(RankError, match=r"^rank 1: died of SIGUSR1"):
        signalled.run_script(*command("fork", "sound"), own_ranks=True)


def test_a_job_is_recorded_and_compared(ddp_group, command):
    job = Job(command("fork", "sound", "{world_size}"), own_ranks=True)
    assert [len(rank.steps) for rank in ddp_group.record(job).ranks] == [2, 2]
    assert_same_training(ddp_group, job)


@pytest.mark.parametrize("own_ranks", [False, True])
def test_a_script_that_leaves_for_want_of_gpus(ddp_group, command, own_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"'Unable to find 2 .*--ddp-device=virtual"):
        ddp_group.run_script(*command("fork", "gpus0"), own_ranks=own_ranks)
    ddp_group.using(accept=["unchecked"]).run_script(*command("fork", "gpus0"), own_ranks=own_ranks)
    with pytest.raises(RankError) as caught:
        ddp_group.run_script(*command("fork", "gpus1"), own_ranks=own_ranks)
    assert "--ddp-device=virtual" in caught.value.failures[0].hint


SPAWNS_A_WORKER = """
import torch

class Batch:
    def __init__(self, samples):
        self.gpus = torch.cuda.device_count()

if __name__ == "__main__":
    options = {"collate_fn": Batch, "num_workers": 1, "multiprocessing_context": "spawn"}
    print(next(iter(torch.utils.data.DataLoader([0], **options))).gpus)
"""


def test_a_spawned_child_has_the_virtual_gpus_and_the_scripts_classes(ddp_group, tmp_path):
    (tmp_path / "load.py").write_text(SPAWNS_A_WORKER)
    alone = ddp_group.using(device="virtual", virtual_gpus=3, world_size=1)
    assert alone.run_script(tmp_path / "load.py")[0].stdout == "3\n"


def test_which_last_lines_tell_of_too_few_gpus():
    assert says_it_lacks_gpus("Requires at least 2 GPUs to run.")
    assert says_it_lacks_gpus("CUDA isn't available")
    assert not says_it_lacks_gpus("cuda available: False")
    assert not says_it_lacks_gpus("No GPU found, using the CPU")
    assert not says_it_lacks_gpus("no checkpoint found")
