"""Hypothesis strategies. Each value builds the real thing and predicts what torch does with it."""

from typing import TYPE_CHECKING

from pytest_ddp.core.exports import lazily

if TYPE_CHECKING:
    from pytest_ddp.strategies.environments import RankEnvironment as RankEnvironment
    from pytest_ddp.strategies.environments import rank_environments as rank_environments
    from pytest_ddp.strategies.environments import resolve_rank as resolve_rank

_HOMES = {
    "RankEnvironment": "environments",
    "rank_environments": "environments",
    "resolve_rank": "environments",
}
__all__ = list(_HOMES)
__getattr__ = lazily(__name__, _HOMES)
