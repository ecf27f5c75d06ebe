"""Cost by number of ranks, of tests and of collectives."""

import statistics
import sys
from pathlib import Path

from common import OURS, PYTEST, marked, run, write

#: Lets the generated tests measure memory as the benchmark does.
IMPORTS = f"""
    import sys, time
    import psutil
    sys.path.append({str(Path(__file__).parent)!r})
    from common import family_pss
"""


def world_sizes(folder, rounds):
    body = """
    def test_warm_up(ddp_group):
        ddp_group.using(world_size=1, fresh=True).run(int)

    def test_size(ddp_group):
        start = time.perf_counter()
        ddp_group.run(step)
        print("RESULT", time.perf_counter() - start, family_pss(os.getpid()))
    """
    path = write(folder, "sizes", IMPORTS + body)
    alone = "import psutil, torch._dynamo; "
    alone += "print('RESULT', psutil.Process().memory_full_info().uss / 1e6)"
    ((one,),) = marked(run(folder, [sys.executable, "-c", alone])[1], "RESULT")
    print("ranks  start and one step  PSS of all processes  private memory of N imports of torch")
    for size in (2, 4, 8, 16, 32):
        ((took, pss),) = marked(
            run(folder, [*OURS, "-s", f"--ddp-world-size={size}", path])[1], "RESULT"
        )
        print(f"{size:5}  {took:16.2f} s  {pss:17.0f} MB  {size * one:33.0f} MB")


def soak(folder, rounds):
    """pytest keeps every report, so the growth of one process on the same tests is the baseline."""
    report = """
    def report(number, *processes):
        if number in (1000, 5000):
            print("RESULT", time.perf_counter(), *(p.memory_info().rss / 1e6 for p in processes))
    """
    ours = """
    @pytest.mark.parametrize("number", range(5001))
    def test_step(ddp, number):
        step()
        if ddp.rank == 0 and number % 1000 == 0:
            report(number, psutil.Process().parents()[1], psutil.Process())
    """
    plain = """
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    @pytest.mark.parametrize("number", range(5001))
    def test_step(number):
        step()
        report(number, psutil.Process())
    """
    print("From test 1,000 to test 5,000:")
    for command, body, names in (
        (OURS, ours, ["the controller", "rank 0"]),
        (PYTEST, plain, ["plain pytest"]),
    ):
        path = write(folder, "soak", IMPORTS + report + body)
        (start, *before), (end, *after) = marked(run(folder, [*command, "-s", path])[1], "RESULT")
        for name, first, last in zip(names, before, after, strict=True):
            each = f"{(last - first) / 4:.1f} kB and {(end - start) / 4:.1f} ms a test"
            print(f"{name}: RSS from {first:.0f} to {last:.0f} MB, {last / first:.2f}x; {each}")


def collectives(folder, rounds):
    body = f"""
    def loop(count):
        tensor, start = torch.zeros(4), time.perf_counter()
        for _ in range(count):
            dist.all_reduce(tensor)
        return (time.perf_counter() - start) / count * 1e6

    def test_cost(ddp_group):
        groups = [ddp_group.using(check_collectives=check) for check in (True, False)]
        for _ in range({5 * rounds}):
            print("COST", *(group.run(loop, 1000)[0] for group in groups))
    """
    output = run(folder, [*OURS, "-s", write(folder, "calls", IMPORTS + body)])[1]
    on, off = map(statistics.median, zip(*marked(output, "COST"), strict=True))
    print(f"a small all_reduce: {on:.0f} us with diagnosis, {off:.0f} us without")
    print(f"ratio: {on / off:.2f} (target 1.2: {'met' if on / off <= 1.2 else 'MISSED'})")


def long_tests(folder, rounds):
    body = """
    def calls(start, stop):
        tensor = torch.zeros(1)
        for _ in range(start, stop):
            dist.broadcast(tensor, 0)

    def tags(start, stop):
        tensor, rank = torch.zeros(1), dist.get_rank()
        for tag in range(start, stop):
            (dist.recv if rank else dist.send)(tensor, 1 - rank, tag=tag)

    @pytest.mark.ddp(timeout=800, fresh=True)
    @pytest.mark.parametrize(("loop", "count"), [(calls, 1_000_000), (tags, 100_000)])
    def test_growth(ddp_group, loop, count):
        ddp_group.run(loop, 0, count // 10)
        before = family_pss(os.getpid())
        ddp_group.run(loop, count // 10, count)
        print("RESULT", count, before, family_pss(os.getpid()))
    """
    output = run(folder, [*OURS, "-s", write(folder, "long", IMPORTS + body)])[1]
    print("PSS of all processes, after the first tenth and at the end:")
    for name, (count, before, after) in zip(
        ["calls", "tags"], marked(output, "RESULT"), strict=True
    ):
        print(f"{count:9,.0f} {name}: {before:.0f} to {after:.0f} MB, {after / before:.2f}x")
