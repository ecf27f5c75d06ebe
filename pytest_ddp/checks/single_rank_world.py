"""Running code inside a rank as if that rank were the only one.

Checks use it to see what the user's own code does in a single process, without starting one.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import world

#: LOCAL_RANK keeps its value, because code picks its device by it.
_VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_CONTEXT_FIELDS = {"rank": 0, "world_size": 1, "_gather": lambda obj: [obj]}
_contexts: list[object] = []


def follow(context: object) -> None:
    """Register a value of the `ddp` fixture, so that it too reports a single rank in the block."""
    _contexts.append(context)


@contextmanager
def single_rank_world() -> Iterator[None]:
    """Make torch.distributed, the environment and the `ddp` fixture report rank 0 of 1.

    Every rank must enter it.
    """
    with ExitStack() as stack:
        with notices.required("the comparison with a world of one rank"):
            stack.enter_context(world.single_rank_default_group())
        # Only these variables are put back, so that the block's own changes to others last.
        for name in _VARIABLES.keys() & os.environ.keys():
            stack.callback(os.environ.__setitem__, name, os.environ[name])
            os.environ[name] = _VARIABLES[name]
        for context in _contexts:
            # Through `vars`, because the context is a frozen dataclass.
            stack.callback(vars(context).update, vars(context).copy())
            vars(context).update(_CONTEXT_FIELDS)
        yield
