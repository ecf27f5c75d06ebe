"""The cost of the checks that watch an unchanged test, and of comparing a whole job."""

import statistics

from common import OURS, marked, run, write

CHECKS = ["--ddp-check-sync", "--ddp-check-data", "--ddp-check-rng"]
TESTS = """
import time

@pytest.mark.parametrize("number", range(201))
def test_step(ddp, number):
    step()
    if ddp.rank == 0 and number % 200 == 0:
        print("CLOCK", time.perf_counter())
"""
LONG_LOOP = """
import psutil
from torch.utils.data import DataLoader, DistributedSampler

@pytest.mark.ddp(timeout=800)
def test_loop(ddp):
    rows = torch.randn(64_000, 16, generator=torch.Generator().manual_seed(0))
    mlp = nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))
    model, sampler = nn.parallel.DistributedDataParallel(mlp), DistributedSampler(rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(12):
        sampler.set_epoch(epoch)
        for batch in DataLoader(rows, 32, sampler=sampler):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        if ddp.rank == 0:
            print("RSS", psutil.Process().memory_info().rss / 1e6)
"""
JOB = """
import resource
from functools import partial
from pytest_ddp.checks import assert_same_training

def job(folder, steps):
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4096, 8192, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in torch.randn(steps, 4, 4096):
        optimizer.zero_grad()
        model(rows[dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
        optimizer.step()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start
    print("GREW", steps, dist.get_world_size(), grown / 2**17)

@pytest.mark.parametrize("steps", [2, 12])
def test_job(ddp_group, steps):
    assert_same_training(ddp_group, partial(job, steps=steps))
"""


def watching(folder, rounds):
    times = {"unwatched": [], "watched": []}
    for _ in range(rounds):
        for options, own in zip(([], CHECKS), times.values(), strict=True):
            took, output = run(folder, [*OURS, "-s", *options, write(folder, "it", TESTS)])
            (first,), (last,) = marked(output, "CLOCK")
            own.append((took, (last - first) / 200))
    for position, name in enumerate(("201 tests, as a whole process", "one test")):
        off, on = (statistics.median(row[position] for row in own) for own in times.values())
        print(f"{name}: {off:.4g} s, and {on:.4g} s watched; ratio {on / off:.2f} (target 1.3)")
    path = write(folder, "long", LONG_LOOP)
    for options in ([], CHECKS[1:], CHECKS):
        sizes = [row[0] for row in marked(run(folder, [*OURS, "-s", *options, path])[1], "RSS")]
        shown = ", ".join(f"{sizes[epoch]:.0f}" for epoch in (0, 5, 11))
        print(f"RSS after 1,000, 6,000 and 12,000 steps, with {options}: {shown} MB")


def same_training(folder, rounds):
    output = run(folder, [*OURS, "--capture=fd", "-rP", write(folder, "job", JOB)])[1]
    print("The growth of a rank's peak RSS, in sizes of a model of 128 MB (target 4):")
    for steps, size, growth in marked(output, "GREW"):
        print(f"{steps:3.0f} steps at world size {size:.0f}: {growth:.2f}")
