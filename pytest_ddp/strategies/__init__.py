"""Hypothesis strategies. Each value builds the real thing and predicts what torch does with it.

launchers  the variables that each launcher gives its processes, from `launch_variables`
layouts    activation checkpoints, and what DDP does with them
outputs    what a forward returns, and what DataParallel makes of it, by `gather_rules`
saved      ways to save and load a model, and which of them work
values     what all drawn values share; `support` has the part of that which needs torch
"""

from typing import TYPE_CHECKING

from pytest_ddp._common.modules import lazily

if TYPE_CHECKING:
    from pytest_ddp.strategies.launchers import RankEnvironment as RankEnvironment
    from pytest_ddp.strategies.launchers import rank_environments as rank_environments
    from pytest_ddp.strategies.launchers import resolve_rank as resolve_rank
    from pytest_ddp.strategies.layouts import CheckpointLayout as CheckpointLayout
    from pytest_ddp.strategies.layouts import checkpoint_layouts as checkpoint_layouts
    from pytest_ddp.strategies.outputs import ByReplica as ByReplica
    from pytest_ddp.strategies.outputs import Container as Container
    from pytest_ddp.strategies.outputs import ReplicaOutputs as ReplicaOutputs
    from pytest_ddp.strategies.outputs import model_outputs as model_outputs
    from pytest_ddp.strategies.saved import SavedCheckpoint as SavedCheckpoint
    from pytest_ddp.strategies.saved import saved_checkpoints as saved_checkpoints
    from pytest_ddp.strategies.values import Outcome as Outcome

__all__, __getattr__ = lazily(__name__)
