"""Run ordinary pytest tests on several torch.distributed ranks.

A spawned rank imports this package before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_ddp.controller.handle import GroupHandle as GroupHandle
    from pytest_ddp.controller.scripts import ScriptResult as ScriptResult
    from pytest_ddp.core.errors import RankError as RankError
    from pytest_ddp.core.errors import RankFailure as RankFailure
    from pytest_ddp.rank.context import RankContext as RankContext
    from pytest_ddp.virtual.devices import virtual_devices as virtual_devices

_HOMES = {
    "GroupHandle": "controller.handle",
    "RankContext": "rank.context",
    "RankError": "core.errors",
    "RankFailure": "core.errors",
    "ScriptResult": "controller.scripts",
    "virtual_devices": "virtual.devices",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
