"""One workload under each harness, interleaved, as whole-process medians."""

import statistics
import sys

from common import OURS, PYTEST, WORKLOAD, marked, run, write

OWN = """
    @pytest.mark.parametrize("number", range({count}))
    def test_step(ddp, number):
        step()
"""
IN_PROCESS = """
    @pytest.fixture(scope="session", autouse=True)
    def group():
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()

    @pytest.mark.parametrize("number", range({count}))
    def test_step(number):
        step()
"""
CONTINUOUS = """
    from torch.testing._internal.common_distributed import MultiProcContinuousTest

    class TestSteps(MultiProcContinuousTest):
        world_size = 2

        @classmethod
        def backend_str(cls):
            return "gloo"

    for number in range({count}):
        setattr(TestSteps, f"test_{{number}}", lambda self: step())
    del MultiProcContinuousTest
"""
POOL = """
    import multiprocessing
    import torch._dynamo  # Before the fork, so that the workers share it.

    def join(rank, path):
        dist.init_process_group("gloo", f"file://{{path}}", rank=rank, world_size=2)

    @pytest.fixture(scope="session")
    def pool(tmp_path_factory):
        path = tmp_path_factory.mktemp("pool") / "store"
        with multiprocessing.get_context("fork").Pool(2) as workers:
            workers.starmap(join, [(0, path), (1, path)], chunksize=1)
            yield workers

    @pytest.mark.parametrize("number", range({count}))
    def test_step(pool, number):
        pool.starmap(step, [(), ()], chunksize=1)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

#: Command, test file and number of tests.
HARNESSES = {
    "pytest-ddp": (OURS, OWN, 50),
    "one process": (PYTEST, IN_PROCESS, 50),
    "torchrun": ([*TORCHRUN, *PYTEST[1:]], IN_PROCESS, 50),
    "MultiProcContinuousTest": (PYTEST, CONTINUOUS, 50),
    "forked Pool": (PYTEST, POOL, 50),
    "pytest-ddp, fresh": ([*OURS, "--ddp-fresh"], OWN, 50),
    "pytest-ddp, 500": (OURS, OWN, 500),
    "forked Pool, 500": (PYTEST, POOL, 500),
}
TARGETS = [
    ("pytest-ddp", "one process", 1.05),
    ("pytest-ddp", "forked Pool", 1.1),
    ("pytest-ddp", "torchrun", 0.75),
    ("pytest-ddp", "MultiProcContinuousTest", 0.5),
    ("pytest-ddp, fresh", "one process", 1.3),
    ("pytest-ddp, 500", "forked Pool, 500", 1.0),
]


LIGHTNING = "\n    import lightning\n"
REPLACING = """
    import time

    def test_it(ddp_group):
        for _ in range(6):
            with pytest.raises(Exception, match="exited"):
                ddp_group.run(os._exit, 0)
            start = time.perf_counter()
            ddp_group.run(int)
            print("REPLACED", time.perf_counter() - start)
"""


def with_lightning(folder, rounds):
    """Lightning reads RANK as it is imported, so each rank imports the tests for itself."""
    names = "pytest-ddp", "torchrun"
    harnesses = {n: (HARNESSES[n][0], LIGHTNING + HARNESSES[n][1], 50) for n in names}
    compare(folder, rounds, harnesses, [(*names, 1.25)])
    _, output = run(folder, [*OURS, "-s", write(folder, "replacing", LIGHTNING + REPLACING)])
    seconds = statistics.median(row[0] for row in marked(output, "REPLACED"))
    print(f"replacing ranks: {seconds:.2f} s (target 0.5)")


LAUNCHING = """
    import time

    def test_it(ddp_group):
        for _ in range({count}):
            start = time.perf_counter()
            ddp_group.run_script("train.py")
            print("LAUNCHED", time.perf_counter() - start)
"""
SCRIPT_BODY = """
dist.init_process_group("gloo")
step()
dist.barrier()
dist.destroy_process_group()
"""


def scripts(folder, rounds):
    (folder / "train.py").write_text(WORKLOAD.replace("import pytest\n", "") + SCRIPT_BODY)
    theirs = statistics.median(run(folder, [*TORCHRUN, "train.py"])[0] for _ in range(rounds))
    _, output = run(folder, [*OURS, "-s", write(folder, "it", LAUNCHING.format(count=1 + rounds))])
    first, *later = (row[0] for row in marked(output, "LAUNCHED"))
    ours = statistics.median(later)
    print(f"torchrun {theirs:.2f} s; run_script {first:.2f} s at first, and then {ours:.2f} s")
    print(f"ratio: {ours / theirs:.2f} (target 0.25)")


def compare(folder, rounds, harnesses=HARNESSES, targets=TARGETS):
    seconds = {name: [] for name in harnesses}
    for _ in range(rounds):
        for number, (name, (command, body, count)) in enumerate(harnesses.items()):
            took, output = run(folder, [*command, write(folder, number, body.format(count=count))])
            assert f"{count} passed" in output, output
            seconds[name].append(took)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:26}{medians[name]:6.2f} s  ({min(times):.2f} to {max(times):.2f})")
    print()
    for ours, other, target in targets:
        ratio = medians[ours] / medians[other]
        verdict = "met" if ratio <= target else "MISSED"
        print(f"{ours} / {other}: {ratio:.2f} (target {target}: {verdict})")
