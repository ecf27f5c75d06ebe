"""The words in braces that stand for something in a script's arguments and variables.

All other braces are text, and so is `${world_size}`, which is Hydra's or a shell's.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from pytest_ddp._run.script_spec import Script

FOLDER = re.compile(r"(?<!\$)\{folder\}")
CHECKPOINT = re.compile(r"(?<!\$)\{checkpoint\}")
_WORLD_SIZE = re.compile(r"(?<!\$)\{(?:(\d+) *//? *)?world_size\}")


def filled(text: str, placeholder: re.Pattern[str], value: object) -> str:
    return placeholder.sub(lambda _: str(value), text)


def with_world_size(text: str, world_size: int) -> str:
    """Fill in "{world_size}", and each share of a total such as "{8/world_size}"."""
    __tracebackhide__ = True

    def number(found: re.Match[str]) -> str:
        __tracebackhide__ = True
        if found[1] is None:
            return str(world_size)
        share, rest = divmod(int(found[1]), world_size)
        if rest:
            raise ValueError(
                f"{found[0]} in {text!r} is no whole number at world size {world_size}; choose a "
                "total that each world size of the test divides"
            )
        return str(share)

    return _WORLD_SIZE.sub(number, text)


def throughout(script: Script, fill: Callable[[str], str]) -> Script:
    """Apply `fill` to each argument of a script, and to the value of each of its variables."""
    __tracebackhide__ = True
    environ = {name: fill(value) for name, value in script.environ.items()}
    return replace(script, argv=list(map(fill, script.argv)), environ=environ)
