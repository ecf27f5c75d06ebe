"""`assert_resolves_rank`, on sound resolvers and on the usual mistakes."""

import functools
import os

import pytest

from pytest_ddp.checks import assert_resolves_rank
from pytest_ddp.strategies import resolve_rank

MPI = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "JSM_NAMESPACE_RANK")


def first_of(*names):
    def get_rank():
        return next((int(os.environ[name]) for name in names if name in os.environ), 0)

    return get_rank


def test_the_plugins_resolver_passes_and_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    before = dict(os.environ)
    assert_resolves_rank(resolve_rank)
    assert os.environ == before


def test_the_order_that_the_report_advises_passes():
    assert_resolves_rank(first_of("RANK", *MPI, "LOCAL_RANK", "SLURM_PROCID"))


def test_the_report_names_the_launch_and_its_variables():
    with pytest.raises(AssertionError) as caught:
        assert_resolves_rank(first_of("RANK", *MPI, "SLURM_PROCID", "LOCAL_RANK"))
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("get_rank() is not the global rank under a batch script in which")
    assert lines[0].endswith("RankEnvironment('sbatch-lightning', (2,)) [wrong-rank]")
    assert lines[4].split()[:4] == ["1", "0", "0", "LOCAL_RANK=1"]
    assert "SLURM_PROCID=0" in lines[4]
    assert "only then SLURM_PROCID" in lines[-1]


@pytest.mark.parametrize(
    ("fn", "launchers", "message"),
    [
        (first_of("LOCAL_RANK"), None, r"under torchrun: RankEnvironment\('torchrun', \(1, 1\)\)"),
        (first_of("RANK"), None, r"(?s)under srun.*Also wrong under.*'hydra'"),
        (first_of("SLURM_PROCID"), ["srun", "srun-torchrun"], "under torchrun under srun"),
        (lambda: os.environ["RANK"], "torchrun", "It returns text"),
        (lambda: int(os.environ["RANK"][0]), "torchrun", r"\(12,\)"),
        (lambda: int(os.environ["RANK"]), "srun", r"raised KeyError\('RANK'\)"),
        (functools.cache(resolve_rank), None, "with no cache"),
        (resolve_rank, "lightning", "do not determine the rank"),
        (resolve_rank, "kubeflow-spawn", "do not determine the rank"),
    ],
)
def test_mistakes(fn, launchers, message):
    with pytest.raises(AssertionError, match=message):
        assert_resolves_rank(fn, launchers=launchers)


def test_the_local_rank_is_recognised():
    with pytest.raises(AssertionError, match="It returns the local rank"):
        assert_resolves_rank(lambda: int(os.environ["LOCAL_RANK"]))


def test_narrowing():
    assert_resolves_rank(first_of("RANK"), ["torchrun", "deepspeed", "kubeflow"])
    assert_resolves_rank(first_of("LOCAL_RANK"), "lightning", max_nodes=1)


def test_bad_arguments():
    with pytest.raises(TypeError, match="pass it uncalled"):
        assert_resolves_rank(0)
    with pytest.raises(ValueError, match="got 'slurm'"):
        assert_resolves_rank(resolve_rank, "slurm")
    with pytest.raises(ValueError, match="max_nodes must be"):
        assert_resolves_rank(resolve_rank, max_nodes=0)
