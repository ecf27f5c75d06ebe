"""Whatever plain pytest reports, ranks report: generated files are run both ways and compared."""

import os
import random
import sys
import tempfile
import textwrap

import pytest

#: What a test may do at each of its stages. `only` is true on one rank, and in plain pytest.
ACTIONS = [
    "pass",
    "pass",
    "pass",
    "assert not only",
    "raise Exit",
    "raise Timeout('[XPASS(strict)] Unexpected success')",
    "pytest.skip('no')",
    "pytest.xfail('known')",
    "pytest.fail('[XPASS(strict)] by hand', pytrace=False)",
    "sys.exit(0)",
    "warnings.warn('deprecated', FutureWarning)",
    "Leaky()",
    "in_thread(lambda: 1 / 0)",
    "raise unittest.SkipTest('no')",
]
FUNCTION_ACTIONS = [
    "with subtests.test('inner'): assert not only",
    "with subtests.test('inner'): pass",
    "request.applymarker(pytest.mark.xfail(reason='late'))",
    "request.addfinalizer(lambda: 1 / 0)",
]
MARKS = [
    *[""] * 5,
    "@pytest.mark.xfail",
    "@pytest.mark.xfail(strict=True)",
    "@pytest.mark.xfail(raises=Exit)",
    "@pytest.mark.xfail(run=False)",
    "@pytest.mark.skipif('True')",
    "@pytest.mark.filterwarnings('error')",
]
HEADER = """
import os, sys, threading, unittest, warnings
import pytest

pytestmark = [pytest.mark.ddp] if os.environ.get("ON_RANKS") else []

class Exit(Exception): pass
class Timeout(Exception): pass

class Leaky:
    def __del__(self):
        raise ValueError("never closed")

class Only:
    def __bool__(self):
        return os.environ.get("RANK", "1") == "1"

only = Only()

def in_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()
"""
FUNCTION = """
@pytest.fixture
def fixture_{number}(request, subtests):
    {0}
    yield
    {2}

{mark}
def test_{number}(fixture_{number}, request, subtests):
    {1}
"""
CLASS = """
class Test{number}(unittest.TestCase):
    def setUp(self):
        {0}

    def tearDown(self):
        {2}

    {mark}
    def test_it(self):
        {1}
"""


def generate(seed, count):
    """Return the tests of a file, by their numbers. Each has at most two stages that act."""
    draw, tests = random.Random(seed), {}
    for number in range(count):
        is_class = draw.random() < 0.3
        choices = ACTIONS + ([] if is_class else FUNCTION_ACTIONS * 2)
        stages = [draw.choice(choices) for _ in range(3)]
        stages[draw.choice([0, 0, 1, 2])] = "pass"
        # A rank whose setup passed would have a teardown to run, and plain pytest would not.
        stages[0] = "assert False" if stages[0] == "assert not only" else stages[0]
        # After these, plain pytest never tears the test's other fixtures down.
        if "sys.exit" in stages[2] or "addfinalizer" in stages[0] + stages[1]:
            stages[2] = "pass"
        mark = draw.choice(MARKS + ["@unittest.expectedFailure"] * 8 * is_class)
        tests[number] = (CLASS if is_class else FUNCTION).format(*stages, number=number, mark=mark)
    return tests


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(max(1, metafunc.config.getoption("programs") // 100)))


@pytest.mark.slow
def test_generated_files(project, seed):
    tests = generate(seed, 100)
    project.write("test_generated.py", HEADER + "".join(tests.values()))
    plain = project.run("-p", "no:ddp", "-p", "no:rerunfailures")  # It crashes on some subtests.
    on_ranks = project.run("--ddp-backend=gloo", env={"ON_RANKS": "1"})
    outcomes = [
        {name: one.outcome for name, one in run.results.items()} for run in (plain, on_ranks)
    ]
    for name in [
        name
        for name, outcome in outcomes[0].items()
        if " [" in name and "failed" in outcome.split("+")
    ]:
        # Ranks always fail the test of a failed subtest, where pytest may skip or xpass it.
        for of_run in outcomes:
            of_run.pop(name.split()[0])
    assert len(set(outcomes[0].values())) > 6
    differences = [
        f"{name}: {outcomes[0].get(name)}, but on ranks {outcomes[1].get(name)}"
        + tests[int("".join(filter(str.isdigit, name)))]
        for name in sorted({*outcomes[0], *outcomes[1]})
        if outcomes[0].get(name) != outcomes[1].get(name)
    ]
    assert not differences, "\n".join(differences)
    assert plain.code == on_ranks.code


def test_an_xfail_mark_covers_only_the_ranks_that_have_it(project):
    project.write(
        "test_it.py",
        """
        import os, time
        import pytest

        @pytest.fixture(autouse=True)
        def known_on_rank_0(ddp, request):
            if ddp.rank == 0:
                request.applymarker(pytest.mark.xfail)

        def test_expected(ddp):
            assert ddp.rank

        def test_other_rank(ddp):
            assert not ddp.rank

        def test_other_rank_later(ddp):
            time.sleep(2 * ddp.rank)
            raise ValueError

        def test_other_rank_dies(ddp):
            ddp.rank and os._exit(0)
        """,
    )
    outcomes = [result.outcome for result in project.run().results.values()]
    assert outcomes == ["xfailed", "failed", "failed", "failed"]


LATE = {
    "idle": ("threading.Timer(0.1, os.abort).start()", "died of SIGABRT"),
    "at exit": ("atexit.register(os._exit, 3)", "exited with code 3 at exit"),
    "thread": ("threading.Timer(1.2, lambda: 1 / 0).start()", "ZeroDivisionError"),
    "garbage": ("gc.disable(); leaky = Leaky(); leaky.cycle = leaky", "never closed"),
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_what_goes_wrong_after_a_test_fails_the_run(project, workers):
    tests = [
        f"""
        @pytest.mark.ddp(fresh={name != "idle"})
        def test_{number}(ddp):
            if ddp.rank == 1:
                {action}

        def test_meanwhile_{number}():
            time.sleep({0.5 * (name == "idle")})
        """
        for number, (name, (action, _)) in enumerate(LATE.items())
    ]
    source = "".join(map(textwrap.dedent, tests)) + "\ndef test_next(ddp): pass\n"
    project.write("test_it.py", f"import atexit, gc, time\n{HEADER}{source}")
    run = project.run("-Werror::pytest.PytestWarning", f"-n{workers}")
    assert run.code == 1
    reported = 4 if pytest.version_tuple >= (8, 4) else 2  # Plain pytest then misses the others.
    assert f"9 passed, {reported} errors" in run.output
    for number, (_, message) in enumerate(list(LATE.values())[:reported]):
        assert message in (run.output if workers else run[f"test_{number}"].text)


LEFT_RUNNING = """
    import concurrent.futures, multiprocessing, pathlib, threading, time
    import pytest
    from pytest_ddp._run import group

    alone = pytest.mark.ddp(world_size=1, fresh=True)
    forks, kept = multiprocessing.get_context("fork"), []

    def save(name, seconds):
        time.sleep(seconds)
        pathlib.Path(name).touch()

    @alone
    def test_savers(ddp):
        threading.Thread(target=save, args=("by thread", 2.5)).start()
        forks.Process(target=save, args=("by child", 3)).start()

    @alone
    def test_idle(ddp):
        kept.append(forks.Manager())
        kept.append(concurrent.futures.ProcessPoolExecutor(1, forks))
        kept.append(concurrent.futures.ThreadPoolExecutor())
        assert [pool.submit(int).result() for pool in kept[1:]] == [0, 0]
        threading.Thread(target=threading.main_thread().join).start()

    def test_less_patience():
        group.LEFTOVERS_TIMEOUT = 0.1

    @alone
    def test_endless(ddp):
        forks.Process(target=save, args=("never", 999), name="uploader").start()
        threading.Thread(target=save, args=("never", 999), name="saver").start()

    def test_more_patience():
        group.LEFTOVERS_TIMEOUT = 999

    @pytest.mark.ddp(world_size=1)
    def test_before_ctrl_c(ddp):
        threading.Thread(target=save, args=("never", 999)).start()

    def test_ctrl_c():
        raise KeyboardInterrupt
"""


def test_what_a_test_leaves_running_finishes_or_is_named(project):
    project.write("test_it.py", LEFT_RUNNING)
    run = project.run()
    run.expect("test_savers", "passed")
    assert {path.name for path in project.path.glob("by *")} == {"by thread", "by child"}
    run.expect("test_idle", "passed")
    run.expect(
        "test_endless", "teardown error", "thread 'saver', child process 'uploader'", "in save"
    )
    run.expect("test_before_ctrl_c", "teardown error", "cut off thread")


def test_a_teardown_fails_when_idle_ranks_are_dropped(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.fixture(scope="session")
        def resource(ddp):
            yield
            raise ValueError(f"not released at size {ddp.world_size}")

        @pytest.mark.ddp(world_size=[1, 2])
        def test_it(resource):
            pass

        def test_ends_the_run(request):
            request.session.shouldstop = "enough"

        def test_never_runs():
            pass
        """,
    )
    run = project.run("--ddp-max-world-size=2")
    for size in (1, 2):
        assert f"not released at size {size}" in run.output


def test_a_tests_mocks_do_not_reach_the_plugin(project):
    project.write(
        "test_it.py",
        """
        import os, time
        import pytest
        import torch.distributed as dist

        NAMES = {
            os: "getpid listdir fstat dup write close open pread getcwd kill fork _exit",
            os.path: "basename isdir",
            time: "time monotonic sleep clock_gettime time_ns",
        }

        @pytest.fixture
        def mock_all():
            with pytest.MonkeyPatch.context() as patch:
                def apply():
                    for module, names in NAMES.items():
                        for name in names.split():
                            patch.setattr(module, name, lambda *args, **kwargs: 1234)
                    return patch
                yield apply

        def test_on_ranks(ddp, mock_all):
            mock_all().setattr(time, "time", lambda: 1.0)
            dist.barrier(dist.new_group())

        def test_broken(ddp, mock_all):
            patch = mock_all()
            try:
                if ddp.rank:
                    dist.barrier()
            finally:
                patch.undo()

        def test_driving(ddp_group, mock_all):
            patch = mock_all()
            assert ddp_group.run(dist.get_rank) == [0, 1]
            assert os.getpid() == 1234
            patch.undo()
        """,
    )
    run = project.run("--ddp-timeout=30", "--ddp-backend=gloo")
    run.expect("test_on_ranks", "passed")
    run.expect("test_broken", "failed", "rank 1 waited in barrier")
    run.expect("test_driving", "passed")


def test_a_timeout_of_zero_is_no_limit(project):
    project.write(
        "conftest.py",
        """
        from pytest_ddp._config import markers

        markers.TimeLimit.__init__.__defaults__ = (0.2, True)
        """,
    )
    project.write(
        "test_it.py",
        """
        import time
        import pytest

        @pytest.mark.parametrize(
            "name",
            [
                "default",
                pytest.param("theirs", marks=pytest.mark.timeout(0)),
                pytest.param("ours", marks=pytest.mark.ddp(timeout=0)),
                pytest.param("body", marks=pytest.mark.timeout(0.3, func_only=True)),
            ],
        )
        def test_it(ddp, name):
            time.sleep(0.6 if name in ("theirs", "ours") else 30)
        """,
    )
    run = project.run()
    assert "timed out after 0.2 s" in run["test_it[default]"].text
    run.expect("test_it[theirs]", "passed")
    run.expect("test_it[ours]", "passed")
    run.expect("test_it[body]", "failed", "timed out after 0.3 s")


@pytest.mark.slow
def test_ranks_leave_nothing_behind(project):
    project.write(
        "test_it.py",
        """
        import multiprocessing, os, tempfile
        from multiprocessing.shared_memory import SharedMemory
        from pathlib import Path
        import torch

        KEPT = []

        def note(name):
            with open("shared.txt", "a") as file:
                print(name, file=file)

        def test_sound(ddp):
            KEPT.extend([tempfile.NamedTemporaryFile(), tempfile.TemporaryDirectory()])
            KEPT.append(log := open(f"log-{ddp.rank}", "w"))
            log.write("not flushed")
            assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
            KEPT.append(memory := SharedMemory(create=True, size=1))
            note(memory.name)
            KEPT.append(lock := multiprocessing.get_context("spawn").Lock())
            note("sem." + lock._semlock.name[1:])
            torch.multiprocessing.set_sharing_strategy("file_system")
            KEPT.append(tensor := torch.ones(1).share_memory_())
            note(tensor.untyped_storage()._share_filename_cpu_()[1].decode()[1:])
        """,
    )
    with tempfile.TemporaryDirectory() as short_path:  # torch makes a socket in it.
        result = project.command(
            sys.executable, "-m", "pytest", "--basetemp=tmp", env={"TMPDIR": short_path}
        )
        assert result.returncode == 0, result.stdout
        assert not [name for name in os.listdir(short_path) if "torchinductor" not in name]
    names = (project.path / "shared.txt").read_text().split()
    assert len(names) == 6
    assert not [name for name in names if os.path.exists(f"/dev/shm/{name}")]
    assert (project.path / "log-1").read_text() == "not flushed"


def test_a_failed_start_returns_its_descriptors(project):
    project.write(
        "test_it.py",
        """
        import os, resource
        import pytest

        def test_it(ddp_group):
            before, limits = len(os.listdir("/dev/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (before + 25, limits[1]))
            with pytest.raises(OSError, match="Too many open files") as caught:
                ddp_group.using(world_size=8).run(int)
            assert len(os.listdir("/dev/fd")) == before
            assert ddp_group.run(int) == [0, 0]
        """,
    )
    project.run().expect_all_passed()
