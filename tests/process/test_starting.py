"""Choosing between fork and its fallbacks, and failing to start."""

import ctypes

import pytest

pytestmark = pytest.mark.slow

CHECK = """
    import torch

    def test_it(ddp):
        torch.set_num_threads(2)
        assert (torch.ones(600, 600) @ torch.ones(600, 600)).exp().log().isinf().all()
        assert ddp.gather(ddp.rank) == [0, 1]
"""


def test_heavy_tensor_work_at_import_does_not_hang_the_fork(project):
    project.write(
        "conftest.py",
        """
        import torch

        torch.set_num_threads(2)
        weights = torch.randn(1500, 1500, requires_grad=True)
        (weights @ weights).exp().sum().backward()
        """,
    )
    project.write("test_it.py", CHECK)
    run = project.run("--ddp-timeout=60")
    run.expect_all_passed()
    # The OpenMP of older releases of torch cannot stop its threads, and a trial fork shows that.
    can_stop = hasattr(ctypes.CDLL(None), "omp_pause_resource_all")
    assert ("ranks forked" if can_stop else "ranks collect again") in run.output


def test_threads_started_at_import_work_in_ranks(project):
    project.write(
        "test_it.py",
        """
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1, "loader")
        pool.submit(int).result()

        def test_it(ddp):
            assert pool.submit(int).result(timeout=60) == 0
        """,
    )
    run = project.run()
    run.expect_all_passed()
    assert "ranks collect again (collection started threads that a fork would lose" in run.output


def test_a_fork_that_cannot_work_is_noticed(project):
    project.write(
        "conftest.py",
        """
        import os
        import torch

        os.register_at_fork(after_in_child=lambda: setattr(torch.Tensor, "backward", None))
        """,
    )
    project.write("test_it.py", CHECK)
    run = project.run()
    run.expect_all_passed()
    assert "ranks collect again (a trial fork failed" in run.output
    forced = project.run("--ddp-start-method=fork")
    assert forced.code == 4
    assert "use --ddp-start-method=auto or spawn" in forced.output


def test_spawned_ranks_that_collect_other_tests_fail_clearly(project):
    project.write(
        "test_it.py",
        """
        import os
        import pytest

        @pytest.mark.ddp(world_size=1)
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(pid):
            pass
        """,
    )
    (result,) = project.run("--ddp-start-method=spawn").results.values()
    assert result.outcome == "setup error"
    assert "did not find this one" in result.text


def test_a_rank_that_cannot_start_is_an_error_even_under_xfail(project):
    project.write(
        "test_it.py",
        """
        import os
        import pytest

        assert os.environ.get("RANK") != "1", "planted"

        @pytest.mark.xfail
        def test_it(ddp):
            pass
        """,
    )
    run = project.run("--ddp-start-method=spawn")
    run.expect("test_it", "setup error", "rank 1: could not collect", "planted")


def test_fixtures_requested_late(project):
    project.write(
        "test_it.py",
        """
        def test_group(request):
            assert request.getfixturevalue("ddp_group").run(int) == [0, 0]

        def test_ddp(request):
            request.getfixturevalue("ddp")
        """,
    )
    run = project.run()
    run.expect("test_group", "passed")
    run.expect("test_ddp", "failed", "add @pytest.mark.ddp")
