"""Hypothesis strategies. Each value builds the real thing and predicts what torch does with it.

Each strategy has a sub-package, in which `strategy` draws the values. The imports below give the
module of each exported name.
"""

from typing import TYPE_CHECKING

from pytest_ddp._common.modules import lazily

if TYPE_CHECKING:
    from pytest_ddp.strategies.launchers.environment import RankEnvironment as RankEnvironment
    from pytest_ddp.strategies.launchers.resolver import resolve_rank as resolve_rank
    from pytest_ddp.strategies.launchers.strategy import rank_environments as rank_environments
    from pytest_ddp.strategies.layouts.layout import CheckpointLayout as CheckpointLayout
    from pytest_ddp.strategies.layouts.strategy import checkpoint_layouts as checkpoint_layouts
    from pytest_ddp.strategies.outcome import Outcome as Outcome
    from pytest_ddp.strategies.outputs.replica_outputs import ReplicaOutputs as ReplicaOutputs
    from pytest_ddp.strategies.outputs.strategy import model_outputs as model_outputs
    from pytest_ddp.strategies.outputs.templates import ByReplica as ByReplica
    from pytest_ddp.strategies.outputs.templates import Container as Container
    from pytest_ddp.strategies.saved.checkpoint import SavedCheckpoint as SavedCheckpoint
    from pytest_ddp.strategies.saved.strategy import saved_checkpoints as saved_checkpoints

__all__, __getattr__ = lazily(__name__)
