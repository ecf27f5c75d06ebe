"""Telling an error that a change in torch has caused from a bug of the plugin's own."""

import re
import traceback
from types import FrameType, ModuleType

_SIGNATURE_MISMATCH = re.compile(r"\barguments?\b")
#: The modules whose keys are torch's names for an operator's arguments, or for its own variables.
_LOOK_UP_NAMES = ("operators", "wrappers", "loaders")


class TorchChanged(TypeError):
    """Raised where `_compat` has looked at a private API, and found it changed."""


def shows_change(error: BaseException) -> bool:
    """Say whether the error arose in `_compat`, at a missing name or a signature of torch's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [frame for frame in frames if _is_within(_module_of(frame), "pytest_ddp")]
    if not ours or not _is_within(_module_of(ours[-1]), "pytest_ddp._compat.torch"):
        return False
    if isinstance(error, TorchChanged):
        return True
    if isinstance(error, ImportError):
        return _is_within(error.name or "", "torch")
    if isinstance(error, AttributeError):
        if _module_of(frames[-1]) == "unittest.mock":  # It names the object only in its text.
            return "torch" in str(error)
        return _is_torchs(error.obj)
    if isinstance(error, TypeError):
        callee = frames[-1].f_globals.get(re.split(r"[.(]", str(error))[0])  # Its text begins so.
        calls_ours = _is_within(getattr(callee, "__module__", None) or "", "pytest_ddp")
        return bool(_SIGNATURE_MISMATCH.search(str(error))) and not calls_ours
    if isinstance(error, KeyError):
        return _module_of(frames[-1]).rpartition(".")[2] in _LOOK_UP_NAMES and frames[-1] in ours
    # torch's dispatcher raises this for an operator or a key that it does not know.
    return isinstance(error, RuntimeError) and (
        _is_within(_module_of(frames[-1]), "torch") or frames[-1] is ours[-1]
    )


def _is_torchs(owner: object) -> bool:
    """Say whether this is one of torch's modules or classes, or an instance of such a class."""
    if isinstance(owner, ModuleType):
        return _is_within(owner.__name__, "torch")
    kind = owner if isinstance(owner, type) else type(owner)
    return any(_is_within(base.__module__, "torch") for base in kind.__mro__)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")
