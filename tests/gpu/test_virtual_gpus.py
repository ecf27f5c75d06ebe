"""Virtual GPUs: what runs on them, what they refuse, and what a run says of them."""

import shutil

import pytest
import torch
from harness import REPOSITORY, described_tests, expect_as_described

from pytest_ddp._compat.torch import modes
from pytest_ddp._rules.gpus import own_gpus
from pytest_ddp._virtual import autocast
from pytest_ddp.trace import Trace, events
from pytest_ddp.trace.records import GpuUse

SCENARIO = described_tests("virtual_gpus")


@pytest.fixture(scope="module")
def by_marker(new_project):
    return new_project().add("virtual_gpus").run("--ddp-timeout=120")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIO)
def test_scenario(by_marker, name):
    expect_as_described(by_marker, name, SCENARIO[name])


@pytest.mark.slow
def test_the_header_and_the_summary_say_that_they_are_virtual(by_marker):
    assert "ddp: world size 4, nccl on virtual GPUs (4 on a node" in by_marker.output
    assert f"the GPUs of {len(by_marker.results) - 1} tests were virtual" in by_marker.output


WRITTEN_FOR_GPUS = """
    import pytest, torch

    needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

    @needs_two
    def test_ordinary():
        assert torch.ones(1, device="cuda:1").get_device() == 1

    @needs_two
    def test_driven(ddp_group):
        assert ddp_group.run(torch.cuda.current_device) == [0, 1]

    @pytest.mark.ddp(device="cuda")
    def test_on_cuda(ddp):
        assert ddp.device.type == "cuda"

    @pytest.mark.ddp(device="virtual")
    def test_on_virtual():
        pass

    @pytest.mark.ddp(device="virtual", virtual_gpus=1)
    def test_too_few():
        pass
"""


@pytest.mark.slow
def test_the_option_runs_the_tests_that_need_gpus(project):
    project.write("test_it.py", WRITTEN_FOR_GPUS)
    for name in ("test_device_rules.py", "test_gpus.py"):
        shutil.copy(REPOSITORY / "tests" / "gpu" / name, project.path)
    run = project.run("--ddp-device=virtual", "-q", "-k", "not collection_may_initialise_cuda")
    run.expect("test_too_few", "skipped", "virtual_gpus is 1")
    del run.results["test_too_few"]
    run.expect_all_passed()
    assert len(run.results) > 100
    assert "ddp: the GPUs of this run were virtual" in run.output


@pytest.mark.slow
def test_ranks_that_import_with_their_own_variables_see_them_on_import(project):
    source = """
        import os, pytest, torch

        RANK, GPUS = os.environ.get("RANK"), torch.cuda.device_count()

        @pytest.mark.ddp
        def test_it(ddp):
            assert (RANK, GPUS) == (str(ddp.rank), 2)
    """
    project.write("test_it.py", source)
    project.run("--ddp-device=virtual", "--ddp-world-size=2").expect_all_passed()


@pytest.mark.slow
def test_libraries_take_their_gpu_paths(project):
    project.add("virtual_libraries").run("--ddp-device=virtual").expect_all_passed()


@pytest.mark.slow
def test_a_skip_for_want_of_gpus_names_the_option(project):
    project.write("test_it.py", WRITTEN_FOR_GPUS)
    run = project.run("-k", "driven or on_cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    for name in ("test_driven", "test_on_cuda"):
        run.expect(name, "skipped", "--ddp-device=virtual")
    assert "were virtual" not in run.output


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--ddp-device=virtual"]])
def test_they_never_count_as_the_gpus_that_are_required(project, options):
    project.write("test_it.py", WRITTEN_FOR_GPUS)
    run = project.run("--ddp-require-gpus", "-k", "on_virtual", *options)
    run.expect("test_on_virtual", "setup error", "--ddp-require-gpus", "not real")


def test_each_operator_that_cuda_autocasts_has_a_policy():
    listed = {
        *autocast.LOWER_PRECISION,
        *autocast.FLOAT32,
        *autocast.WIDEST,
        "binary_cross_entropy",
    }
    cast = filter(modes.is_autocast_on_cuda, torch._C._dispatch_get_all_op_names())
    names = {name[6:].partition(".")[0] for name in cast if name.startswith("aten::")}
    for_cuda_alone = ("_thnn_fused", "_scaled_dot_product_flash", "_cudnn", "cudnn", "miopen")
    assert [name for name in names - listed if not name.startswith(for_cuda_alone)] == []


def findings_on(*uses):
    return list(own_gpus(Trace([events.Recorded(0, GpuUse(*use))] for use in uses)))


def test_only_a_gpu_that_is_another_ranks_own_is_a_finding():
    loaded = "cuda:0, loaded at train.py:7"
    (finding,) = findings_on(("a", {}), ("b", {"a": loaded}), ("c", {"a": loaded}))
    assert (finding.ranks, finding.where) == ((1, 2), "train.py:7")
    assert findings_on(("a", {"spare": loaded}), ("b", {})) == []


@pytest.mark.slow
def test_ranks_tear_their_fixtures_down_though_a_later_file_needs_new_templates(project):
    project.write(
        "test_a.py",
        """
        import pathlib, pytest

        @pytest.fixture(scope="session")
        def kept():
            yield
            pathlib.Path("torn-down").touch()

        @pytest.mark.ddp(device="virtual")
        def test_marked(ddp, kept): pass
        """,
    )
    project.write("test_b.py", "def test_it(ddp_group): ddp_group.using(device='virtual').run(int)")
    project.run().expect_all_passed()
    assert (project.path / "torn-down").exists()
