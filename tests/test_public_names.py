"""The names that users' tests and settings rely on. More may be added, but none may go."""

import re

import pytest

import pytest_ddp
from pytest_ddp import checks, strategies

EXPORTS = {
    pytest_ddp: """Fault GroupHandle Job OldRelease RankContext RankError RankFailure
        RegressionCase ScriptResult WandbArtifact WandbRun WandbServer spawn virtual_devices""",
    checks: """UncheckedWarning assert_gatherable assert_in_sync assert_matches_single_process
        assert_partitions assert_resolves_rank assert_resumes assert_same_training
        assert_single_writer assert_survives_preemption audit""",
    strategies: """ByReplica CheckpointLayout Container Outcome RankEnvironment ReplicaOutputs
        SavedCheckpoint checkpoint_layouts model_outputs rank_environments resolve_rank
        saved_checkpoints""",
}
GROUP_HANDLE = "record run run_script using world_size"
FIXTURES = "ddp ddp_case ddp_group ddp_tmp_path wandb_server"
OPTIONS = """accept allow-network allow-wandb
    budget parallel-runs
    all backend check-data check-rng check-sync debug-rank device explore explore-limit
    fresh gpu-wait launcher lease-dir max-world-size node-wait only-release release-cache releases
    replay-order require-gpus seed share-gpu start-method strict timeline timeout world-size"""
MARKERS = {
    "ddp": """accept allow_network allow_wandb local_parameters rules
        backend check_collectives check_data check_rng check_sync device env explore
        explore_limit budget parallel_runs fresh init inject seed timeout world_size""",
    "ddp_case": "affected fixed name package releases report",
    "no_ddp": "",
}


def test_no_public_name_is_gone(request):
    for module, names in EXPORTS.items():
        assert set(names.split()) <= set(module.__all__)
    assert set(GROUP_HANDLE.split()) <= set(dir(pytest_ddp.GroupHandle))
    requester = request.node if pytest.version_tuple >= (8, 1) else request.node.nodeid
    for name in FIXTURES.split():
        assert request._fixturemanager.getfixturedefs(name, requester), name
    for name in OPTIONS.split():
        request.config.getoption(f"--ddp-{name}")  # It raises for an unknown option.
        if name != "only-release":
            assert f"ddp_{name}".replace("-", "_") in request.config._parser._inidict
    declared = {re.match(r"\w+", line)[0]: line for line in request.config.getini("markers")}
    for marker, arguments in MARKERS.items():
        assert set(arguments.split()) <= set(re.findall(r"(\w+)=", declared[marker]))
