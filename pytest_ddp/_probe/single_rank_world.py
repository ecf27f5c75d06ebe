"""Running code inside a rank as if that rank were the only one.

Checks use it to see what the user's own code does in a single process, without starting one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import world, wrappers
from pytest_ddp._compat.torch.groups import live_groups

#: LOCAL_RANK keeps its value, because code picks its device by it.
_VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_CONTEXT_FIELDS = {"rank": 0, "world_size": 1, "_gather": lambda obj: [obj]}
_contexts: list[object] = []


class NotAlone(Exception):
    """The code has reached other ranks, in a way that the world of one rank does not cover."""


def follow(context: object) -> None:
    """Register a value of the `ddp` fixture, so that it too reports a single rank in the block."""
    _contexts.append(context)


@contextmanager
def single_rank_world() -> Iterator[None]:
    """Make torch.distributed, the environment and the `ddp` fixture report rank 0 of 1.

    So do the groups and meshes that were made before. Every rank must enter it. A model that was
    distributed before, such as a teacher, needs its peers, and has them during its forward pass.
    """
    found = wrappers.live(DeviceMesh, *wrappers.wrapper_classes())
    illusion = _Illusion([mesh for mesh in found if isinstance(mesh, DeviceMesh)])
    with ExitStack() as stack:
        # Not `hooks.after_module`: that comes before a wrapper's own hooks, which need the peers.
        for model in (wrapper for wrapper in found if isinstance(wrapper, nn.Module)):
            stack.enter_context(model.register_forward_pre_hook(illusion.pause, prepend=True))
            stack.enter_context(model.register_forward_hook(illusion.resume, always_call=True))
        stack.callback(illusion.pause)
        illusion.resume()
        yield
    if illusion.has_leaked:
        raise NotAlone("it still communicated with other ranks, through a group that it had stored")


class _Illusion:
    """All that is changed to make a rank seem alone. It can be lifted for a while."""

    def __init__(self, meshes: list[DeviceMesh]) -> None:
        self._meshes = meshes
        self._groups = live_groups()
        self._changes = ExitStack()
        self._pauses = 1
        self.has_leaked = False

    def pause(self, *_: object) -> None:
        self._pauses += 1
        self._changes.close()

    def resume(self, *_: object) -> None:
        self._pauses -= 1
        if self._pauses:
            return
        stack = self._changes
        with notices.required("the comparison with a world of one rank"):
            shared = [group for group in self._groups if group.size() > 1]
            stack.callback(self._check_calls, shared, list(map(world.calls_made, shared)))
            single = stack.enter_context(world.single_rank_default_group())
            others = [group for group in self._groups if group is not single]
            stack.enter_context(world.groups_replaced(others, single))
            stack.enter_context(world.meshes_shrunk(self._meshes, single))
            stack.enter_context(world.accelerate_alone())
        # Only these variables are put back, so that the block's own changes to others last.
        for name in _VARIABLES.keys() & os.environ.keys():
            stack.callback(os.environ.__setitem__, name, os.environ[name])
            os.environ[name] = _VARIABLES[name]
        for context in _contexts:
            # Through `vars`, because the context is a frozen dataclass.
            stack.callback(vars(context).update, vars(context).copy())
            vars(context).update(_CONTEXT_FIELDS)

    def _check_calls(self, groups: list[dist.ProcessGroup], before: list[int]) -> None:
        self.has_leaked |= list(map(world.calls_made, groups)) != before
