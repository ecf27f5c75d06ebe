"""`env=` starts real ranks under a launcher's variables."""

import os
from unittest.mock import patch

import pytest
import torch.distributed as dist
from hypothesis import find, given, settings

from pytest_ddp.strategies import RankEnvironment, rank_environments, resolve_rank

pytestmark = pytest.mark.slow


@settings(max_examples=2)
@given(rank_environments(["srun", "openmpi", "deepspeed"], max_world_size=3))
def test_ranks_have_the_drawn_variables(ddp_group, launch):
    seen = ddp_group.using(env=launch).run(lambda: (dist.get_rank(), dict(os.environ)))
    for process, (rank, environ) in zip(launch.ranks, seen, strict=True):
        assert rank == process.rank == resolve_rank(environ)
        assert environ["MASTER_ADDR"] == "127.0.0.1"
        own = {name: value for name, value in process.env.items() if "MASTER" not in name}
        assert own.items() <= environ.items()
        assert ("RANK" in environ) == ("RANK" in own)


@pytest.mark.ddp(env=RankEnvironment("kubeflow", [1, 1]), init=False)
def test_the_code_under_test_can_connect_by_them(ddp):
    dist.init_process_group("gloo")
    assert (dist.get_rank(), ddp.local_rank) == (ddp.rank, 0)


def test_a_library_caches_its_rank_at_import(project):
    project.write("library.py", "import os\nRANK = os.environ.get('SLURM_PROCID')")
    project.write(
        "test_it.py",
        """
        import library, pytest
        from pytest_ddp.strategies import RankEnvironment

        @pytest.mark.ddp(env=RankEnvironment("srun", [1, 1]))
        def test_it(ddp):
            assert ddp.gather(library.RANK) == ["0", "1"]
        """,
    )
    project.run().expect_all_passed()


def test_find_rediscovers_the_duplicate_runs():
    """Only the symptom is given: several processes in which Lightning's import would see rank 0."""
    gate = pytest.importorskip("lightning_fabric.utilities.rank_zero")

    def runs(launch):
        def rank_at_import(process):
            with patch.dict(os.environ, process.env, clear=True):
                return gate._get_rank() or 0

        return [rank_at_import(process) for process in launch.ranks].count(0)

    def smallest(launchers):
        return find(rank_environments(launchers), lambda launch: runs(launch) > 1)

    assert smallest(None) == RankEnvironment("openmpi", 2)
    assert smallest("lightning") == RankEnvironment("lightning", [1, 1])
    assert smallest("sbatch-spawn").ranks[1].env["SLURM_PROCID"] == "0"
