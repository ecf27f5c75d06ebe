"""Run ordinary pytest tests on several torch.distributed ranks.

A spawned rank imports this package before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from typing import TYPE_CHECKING

from pytest_ddp.core.exports import lazily

if TYPE_CHECKING:
    from pytest_ddp.cases.handle import RegressionCase as RegressionCase
    from pytest_ddp.cases.releases.release import OldRelease as OldRelease
    from pytest_ddp.controller.handle import GroupHandle as GroupHandle
    from pytest_ddp.controller.scripts import ScriptResult as ScriptResult
    from pytest_ddp.core.errors import RankError as RankError
    from pytest_ddp.core.errors import RankFailure as RankFailure
    from pytest_ddp.rank.context import RankContext as RankContext
    from pytest_ddp.virtual.devices import virtual_devices as virtual_devices
    from pytest_ddp.wandb_server.handle import WandbServer as WandbServer
    from pytest_ddp.wandb_server.records import WandbArtifact as WandbArtifact
    from pytest_ddp.wandb_server.records import WandbRun as WandbRun

_HOMES = {
    "GroupHandle": "controller.handle",
    "OldRelease": "cases.releases.release",
    "RankContext": "rank.context",
    "RankError": "core.errors",
    "RankFailure": "core.errors",
    "RegressionCase": "cases.handle",
    "ScriptResult": "controller.scripts",
    "WandbArtifact": "wandb_server.records",
    "WandbRun": "wandb_server.records",
    "WandbServer": "wandb_server.handle",
    "virtual_devices": "virtual.devices",
}
__all__ = list(_HOMES)
__getattr__ = lazily(__name__, _HOMES)
