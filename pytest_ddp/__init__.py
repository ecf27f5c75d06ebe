"""Run ordinary pytest tests on several torch.distributed ranks.

A spawned rank imports this package before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from typing import TYPE_CHECKING

from pytest_ddp._common.modules import lazily

if TYPE_CHECKING:
    from pytest_ddp._cases.declaration import OldRelease as OldRelease
    from pytest_ddp._cases.handle import RegressionCase as RegressionCase
    from pytest_ddp._common.arguments import Fault as Fault
    from pytest_ddp._common.errors import RankError as RankError
    from pytest_ddp._common.errors import RankFailure as RankFailure
    from pytest_ddp._pytest.adoption import spawn as spawn
    from pytest_ddp._pytest.commands import Job as Job
    from pytest_ddp._pytest.handle import GroupHandle as GroupHandle
    from pytest_ddp._rank.membership import RankContext as RankContext
    from pytest_ddp._run.script_spec import ScriptResult as ScriptResult
    from pytest_ddp._virtual.data_parallel import virtual_devices as virtual_devices
    from pytest_ddp._wandb.handle import WandbArtifact as WandbArtifact
    from pytest_ddp._wandb.handle import WandbRun as WandbRun
    from pytest_ddp._wandb.handle import WandbServer as WandbServer

__all__, __getattr__ = lazily(__name__)
