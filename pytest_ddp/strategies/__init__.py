"""Hypothesis strategies. Each value builds the real thing and predicts what torch does with it."""

from typing import TYPE_CHECKING

from pytest_ddp._common.exports import lazily

if TYPE_CHECKING:
    from pytest_ddp.strategies.environments import RankEnvironment as RankEnvironment
    from pytest_ddp.strategies.environments import rank_environments as rank_environments
    from pytest_ddp.strategies.environments import resolve_rank as resolve_rank
    from pytest_ddp.strategies.layouts import CheckpointLayout as CheckpointLayout
    from pytest_ddp.strategies.layouts import checkpoint_layouts as checkpoint_layouts
    from pytest_ddp.strategies.outcome import Outcome as Outcome
    from pytest_ddp.strategies.output_templates import ByReplica as ByReplica
    from pytest_ddp.strategies.output_templates import Container as Container
    from pytest_ddp.strategies.outputs import ReplicaOutputs as ReplicaOutputs
    from pytest_ddp.strategies.outputs import model_outputs as model_outputs
    from pytest_ddp.strategies.saved import SavedCheckpoint as SavedCheckpoint
    from pytest_ddp.strategies.saved import saved_checkpoints as saved_checkpoints

_HOMES = {
    "ByReplica": "output_templates",
    "CheckpointLayout": "layouts",
    "Container": "output_templates",
    "Outcome": "outcome",
    "RankEnvironment": "environments",
    "ReplicaOutputs": "outputs",
    "SavedCheckpoint": "saved",
    "checkpoint_layouts": "layouts",
    "model_outputs": "outputs",
    "rank_environments": "environments",
    "resolve_rank": "environments",
    "saved_checkpoints": "saved",
}
__all__ = list(_HOMES)
__getattr__ = lazily(__name__, _HOMES)
