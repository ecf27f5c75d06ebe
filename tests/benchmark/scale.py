"""Cost by number of ranks, of tests and of collectives."""

import statistics
import sys
from pathlib import Path

from common import OURS, marked, run, write

#: Lets the generated tests measure memory as the benchmark does.
IMPORTS = f"""
    import sys, time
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
    body = """
    @pytest.mark.parametrize("number", range(5001))
    def test_step(ddp, number):
        step()
        if number % 1000 == 0 and ddp.rank == 0:
            import psutil
            rank = psutil.Process()
            sizes = (one.memory_info().rss / 1e6 for one in (rank.parents()[1], rank))
            print("RESULT", time.perf_counter(), *sizes)
    """
    rows = marked(run(folder, [*OURS, "-s", write(folder, "soak", IMPORTS + body)])[1], "RESULT")
    print("tests  ms per test  RSS of the controller  RSS of rank 0")
    for index, (now, total, ranks) in enumerate(rows[1:]):
        each = now - rows[index][0]
        print(f"{(index + 1) * 1000:5}  {each:11.2f}  {total:18.0f} MB  {ranks:10.0f} MB")


def collectives(folder, rounds):
    body = f"""
    def loop(count):
        tensor, start = torch.zeros(4), time.perf_counter()
        for _ in range(count):
            dist.all_reduce(tensor)
        return (time.perf_counter() - start) / count * 1e6

    def test_cost(ddp_group):
        for _ in range({rounds}):
            groups = [ddp_group.using(check_collectives=c) for c in (True, False)]
            print("COST", *(group.run(loop, 2000)[0] for group in groups))
        before = family_pss(os.getpid())
        ddp_group.run(loop, 50_000)
        print("GROWTH", family_pss(os.getpid()) - before)
    """
    output = run(folder, [*OURS, "-s", write(folder, "calls", IMPORTS + body)])[1]
    on, off = map(statistics.median, zip(*marked(output, "COST"), strict=True))
    print(f"a tiny all_reduce: {on:.0f} us with diagnosis, {off:.0f} us without: {on / off:.2f}x")
    print(f"PSS growth over 50,000 of them: {marked(output, 'GROWTH')[0][0]:.1f} MB")
