"""`rank_environments` against recorded launches, and its predictions against real libraries."""

import importlib
import json
import os
import pickle
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import find, given, settings

from pytest_ddp._common.environment import without_launcher
from pytest_ddp.strategies import RankEnvironment, rank_environments, resolve_rank
from pytest_ddp.strategies.launch_variables import LAUNCHERS, all_placements
from pytest_ddp.strategies.launchers import launch_variants

RECORDED = json.loads((Path(__file__).parents[1] / "data/launcher-environments.json").read_text())
GENERATED = {
    "torchrun": RankEnvironment("torchrun"),
    "srun-block": RankEnvironment("srun", [2, 2]),
    "srun-cyclic": RankEnvironment("srun", [2, 2], cyclic=True),
    "srun-uneven": RankEnvironment("srun", [4, 2, 1]),
    "sbatch-script": RankEnvironment("sbatch-spawn", 1),
    "sbatch-script-two-tasks-no-srun": RankEnvironment("sbatch-spawn", 2),
    "sbatch-lightning": RankEnvironment("sbatch-lightning", before_launch=True),
    "sbatch-torchrun": RankEnvironment("sbatch-torchrun"),
    "srun-torchrun": RankEnvironment("srun-torchrun", [2, 2]),
    "sbatch-openmpi": RankEnvironment("sbatch-openmpi"),
    "openmpi": RankEnvironment("openmpi"),
    "hydra": RankEnvironment("hydra"),
}
SMALL_LAUNCHES = [
    launch
    for name in LAUNCHERS
    for size in range(1, 5)
    for nodes in range(1, size + 1)
    for placement in all_placements(size, nodes)
    for launch in launch_variants(name, placement)
]


def recorded(name):
    launch = RECORDED["launches"][name]
    return [launch["common"] | own for own in launch["ranks"]]


def comparable(env):
    """Blank or drop the variables that differ from one run to the next."""
    return {
        name: "" if name in ("MASTER_PORT", "SLURM_JOB_ID", "SLURM_JOBID") else value
        for name, value in env.items()
        if name not in ("SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT")
    }


def launcher_variables(env):
    return patch.dict(os.environ, without_launcher(os.environ) | env, clear=True)


@pytest.mark.parametrize("name", GENERATED)
def test_variables_equal_the_recorded_ones(name):
    real = [comparable(env) for env in recorded(name)]
    if name == "sbatch-script-two-tasks-no-srun":
        real *= 2  # The script was recorded alone; spawned children inherit all of it.
    assert [comparable(rank.env) for rank in GENERATED[name].ranks] == real


@pytest.mark.parametrize("name", RECORDED["launches"])
def test_the_resolver_reads_every_recording(name):
    assert [resolve_rank(env) for env in recorded(name)] == list(range(len(recorded(name))))


def resolved(env):
    try:
        return resolve_rank(env)
    except LookupError:
        return None


def test_the_resolver_is_right_exactly_where_the_variables_determine_the_rank():
    for launch in SMALL_LAUNCHES:
        answers = [resolved(rank.env) for rank in launch.ranks]
        assert (answers == list(range(launch.world_size))) == launch.determines_rank, launch


def test_lightning_on_several_nodes_gives_two_ranks_the_same_variables():
    third = RankEnvironment("lightning", [2, 2]).ranks[2]
    assert third.env == RankEnvironment("lightning", [1, 1, 1, 1]).ranks[1].env


def test_env_init_is_what_torch_does():
    def join(env):
        with launcher_variables(env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}):
            return next(rendezvous.rendezvous("env://"))[1:]

    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    with patch.object(rendezvous, "TCPStore"):
        for launch in SMALL_LAUNCHES:
            try:
                joined = [join(rank.env) for rank in launch.ranks]
            except ValueError:
                outcome = "error"
            else:
                true = [(rank.rank, launch.world_size) for rank in launch.ranks]
                outcome = "correct" if joined == true else "silently wrong"
            assert outcome == launch.env_init, launch
    assert {launch.env_init for launch in SMALL_LAUNCHES} == {"correct", "error", "silently wrong"}


@given(rank_environments(min_world_size=1))
def test_values_are_consistent_and_survive_repr_and_pickle(launch):
    assert eval(repr(launch)) == pickle.loads(pickle.dumps(launch)) == launch
    assert hash(eval(repr(launch))) == hash(launch)
    assert [rank.rank for rank in launch.ranks] == list(range(launch.world_size))
    for node, count in enumerate(launch.ranks_per_node):
        assert [r.local_rank for r in launch.ranks if r.node_rank == node] == list(range(count))


@given(rank_environments(["srun", "kubeflow"], min_world_size=3, max_world_size=5, min_nodes=2))
def test_bounds_hold(launch):
    assert launch.launcher in ("srun", "kubeflow")
    assert 3 <= launch.world_size <= 5
    assert 2 <= len(launch.ranks_per_node) <= 4


@pytest.mark.parametrize("name", LAUNCHERS)
def test_every_launcher_is_drawn_and_shrinks_to_two_ranks(name):
    many_examples = settings(max_examples=1000)
    assert (
        find(rank_environments(), lambda x: x.launcher == name, settings=many_examples).world_size
        == 2
    )


def test_cyclic_and_uneven_placements_break_the_usual_arithmetic():
    def miscounts(launch):
        size = launch.ranks_per_node
        return any(r.node_rank * size[r.node_rank] + r.local_rank != r.rank for r in launch.ranks)

    assert find(rank_environments("torchrun"), miscounts).world_size == 3
    even = rank_environments("srun").filter(lambda launch: len(set(launch.ranks_per_node)) == 1)
    assert find(even, miscounts) == RankEnvironment("srun", [2, 2], cyclic=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RankEnvironment("slurm"), "must be one of 'torchrun', 'srun', .* got 'slurm'"),
        (lambda: RankEnvironment("srun", []), "ranks_per_node is empty"),
        (lambda: RankEnvironment("srun", [2, 0]), "at least 1, got 0"),
        (lambda: RankEnvironment("srun", "2"), "at least 1, got '2'"),
        (lambda: RankEnvironment("srun", cyclic=1), "cyclic must be one of False, True; got 1"),
        (lambda: RankEnvironment("torchrun", cyclic=True), "cyclic=True is for 'srun'"),
        (lambda: RankEnvironment("srun", before_launch=True), "is for 'lightning'"),
        (lambda: RankEnvironment("lightning", [2, 1]), "the same number of ranks on every node"),
        (lambda: RankEnvironment("kubeflow", 2), "needs one rank on each node"),
        (lambda: rank_environments([]), "launchers is empty"),
        (lambda: rank_environments(["mpi"]), "got 'mpi'"),
        (lambda: rank_environments(max_world_size=1), "below min_world_size=2"),
        (lambda: rank_environments("spawn", min_nodes=2), "'spawn' needs one node"),
        (lambda: resolve_rank({"RANK": "one"}), "RANK='one' is not a whole number"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
