"""A world of one rank, inside a rank of a larger one."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import world

#: LOCAL_RANK stays, because it names the device.
_VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_contexts: list[object] = []


def follow(context: object) -> None:
    """Make this value of the `ddp` fixture tell of a world of one whenever torch does."""
    _contexts.append(context)


@contextmanager
def world_of_one() -> Iterator[None]:
    """Every rank must enter it, and each is then alone."""
    with ExitStack() as stack:
        with notices.required("the comparison with a world of one rank"):
            stack.enter_context(world.alone())
        for name in _VARIABLES.keys() & os.environ.keys():
            stack.callback(os.environ.__setitem__, name, os.environ[name])
            os.environ[name] = _VARIABLES[name]
        for context in _contexts:
            fields = {"rank": 0, "world_size": 1, "_gather": lambda obj: [obj]}
            stack.callback(vars(context).update, vars(context).copy())
            vars(context).update(fields)
        yield
