"""Scenarios get the same verdicts on NCCL as on Gloo. NCCL is the real one, or a stand-in."""

import functools
import os
import re
from pathlib import Path

import pytest
from harness import described_tests
from stand_in.building import build

from pytest_ddp._gpu.devices import take_inventory

pytestmark = pytest.mark.slow

PLUGINS = Path(__file__).parent / "stand_in"
IMPATIENT = "from pytest_ddp._run import monitor\nmonitor.PATIENCE = 2.0\n"
#: NCCL may buffer a small send, and it ignores tags. So these programs do not hang on it.
ONLY_FOR_GLOO = "not test_both_send and not test_tags"
#: The wait for the GPU that ends the body finds the call that Gloo leaves to the teardown.
FOUND_EARLIER = {"test_async_left_by_a_fixture": "failed"}


def run_on(backend, project, *args):
    """Run the project's tests on "gloo", "nccl" or "stand-in"."""
    options = [*args, f"--ddp-lease-dir={project.path / 'leases'}", "--ddp-timeout=100"]
    if backend == "gloo":
        return project.run(*options, "--ddp-backend=gloo")
    if backend == "stand-in":
        folders, plugin = [PLUGINS, build()], "nccl_on_cpu"
    elif take_inventory(os.environ).nccl:
        folders, plugin = [PLUGINS], "cuda_by_default"
    else:
        pytest.skip("needs a GPU")
    options += ["-o", f"pythonpath={' '.join(map(str, folders))}", "-p", plugin]
    run = project.run(*options, "--ddp-backend=nccl", "--ddp-share-gpu")
    assert "nccl on GPU" in run.output
    return run


def headline(result):
    """Return the first line of a report, less the values that differ from run to run."""
    return re.sub(r"-?\d\.\d+(e-\d+)?|0x\w+|\[\d+, \d+\]", "", result.text.partition("\n")[0])


@pytest.fixture(scope="module")
def run_scenario(new_project):
    @functools.cache
    def run(scenario, backend):
        project = new_project().add(scenario)
        project.write("conftest.py", IMPATIENT)
        return project, run_on(backend, project, "-k", ONLY_FOR_GLOO)

    return run


@pytest.fixture(params=["stand-in", "nccl"])
def backend(request):
    return request.param


@pytest.mark.parametrize(
    "scenario", ["verdicts", "deadlocks", pytest.param("properties", marks=pytest.mark.thorough)]
)
def test_verdicts_are_those_of_gloo(run_scenario, scenario, backend):
    _, run = run_scenario(scenario, backend)
    _, on_gloo = run_scenario(scenario, "gloo")
    expected = {
        name: FOUND_EARLIER.get(name, result.outcome) for name, result in on_gloo.results.items()
    }
    assert len(expected) > 20
    assert {name: result.outcome for name, result in run.results.items()} == expected, run.output
    for name, result in run.results.items():
        assert ("timed out" in headline(result)) == ("timed out" in headline(on_gloo[name])), name


def test_queued_calls_get_the_reports_of_gloo_and_fixtures_are_torn_down(run_scenario, backend):
    project, run = run_scenario("queued", backend)
    _, on_gloo = run_scenario("queued", "gloo")
    assert run.results.keys() == described_tests("queued").keys()
    for name, result in run.results.items():
        assert result.outcome == on_gloo[name].outcome == name.rpartition("_")[2], result.text
        if result.outcome == "failed":
            assert headline(result) == headline(on_gloo[name])
    source = (project.path / "test_queued.py").read_text()
    owners = re.findall(r"def (test_\w+)\(.*(?:cleans_up|meets_in_teardown)", source)
    torn_down = {path.stem for path in project.path.glob("*.torn")}
    assert len(owners) > 10
    assert torn_down == {f"{name}.{rank}" for name in owners for rank in (0, 1)}


def test_an_irecv_before_the_isend_on_both_ranks_is_diagnosed(project, backend):
    project.write(
        "test_it.py",
        """
        import torch, torch.distributed as dist

        def test_it(ddp):
            got, peer = torch.zeros(1), 1 - ddp.rank
            for work in [dist.irecv(got, peer), dist.isend(torch.ones(1), peer)]:
                work.wait()
            assert got.item() == 1
        """,
    )
    project.write("conftest.py", IMPATIENT)
    run_on(backend, project).expect("test_it", "failed", "deadlock", "batch_isend_irecv")


def test_without_an_abort_a_waiting_rank_is_killed_with_no_teardown(project):
    project.add("queued").write(
        "conftest.py",
        """
        from pytest_ddp._compat.torch import gpus

        gpus.abort = lambda backends: None
        """,
    )
    run = run_on("stand-in", project, "-k", "error_beside_a_read")
    run.expect("test_an_error_beside_a_read_failed", "failed", "rank 0: killed")
    assert not list(project.path.glob("*.0.torn"))


def test_the_stand_in_treats_its_caller_as_nccl_does(project):
    project.write(
        "test_it.py",
        """
        import pytest, queued_nccl, torch, torch.distributed as dist

        def test_calls_return_early(ddp):
            total = torch.ones(1)
            if ddp.rank == 0:
                dist.all_reduce(total)
            assert ddp.gather(queued_nccl.is_busy()) == [True, False]
            if ddp.rank == 1:
                dist.all_reduce(total)
            assert total.item() == 2

        def test_a_refusal_that_is_caught(ddp):
            if ddp.rank == 0:
                with pytest.raises(ValueError, match="contiguous"):
                    dist.all_reduce(torch.ones(4)[::2])
            dist.barrier()

        @pytest.mark.ddp(timeout=2)
        def test_a_split_needs_every_rank(ddp):
            dist.group.WORLD.bound_device_id = torch.device("cuda", 0)  # As `device_id` sets it.
            dist.new_group([0], backend="gloo")

        def test_an_error_of_the_device(ddp):
            if ddp.rank == 1:
                queued_nccl.fail()

        @pytest.fixture
        def fails_in_teardown():
            yield
            queued_nccl.fail()

        def test_an_error_that_nobody_sees(ddp, fails_in_teardown): pass

        def test_the_next_ranks_are_sound(ddp):
            dist.barrier()
        """,
    )
    run = run_on("stand-in", project)
    run.expect("test_calls_return_early", "passed")
    run.expect("test_a_refusal_that_is_caught", "passed")
    run.expect("test_a_split_needs_every_rank", "failed", "rank 1: timed out", "new_group")
    run.expect("test_an_error_of_the_device", "failed", "rank 1: RuntimeError: CUDA error")
    run.expect("test_the_next_ranks_are_sound", "passed")


def test_with_no_journal_a_skip_hides_no_failure_of_ranks_that_do_not_need_it(project):
    project.write(
        "test_it.py",
        """
        import pytest, time, torch, torch.distributed as dist

        pytestmark = pytest.mark.ddp(world_size=3, check_collectives=False)

        @pytest.mark.parametrize("expected", [2, 3])
        def test_bystanders(ddp, expected):
            pair = dist.new_group([0, 1])
            if ddp.rank == 2:
                pytest.skip("not here")
            for _ in range(3):
                time.sleep(0.5 * ddp.rank)
                dist.all_reduce(total := torch.ones(1), group=pair)
                total = total.item()
            assert total == expected
            dist.barrier()
        """,
    )
    run = run_on("stand-in", project)
    run.expect("test_bystanders[2]", "skipped")
    run.expect("test_bystanders[3]", "failed", "assert 2.0 == 3")
