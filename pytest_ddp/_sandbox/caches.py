"""The folders of caches. Runs share them, so that a model is fetched or compiled only once."""

import getpass
import tempfile
from contextlib import suppress

from pytest_ddp._common.unpatched import os
from pytest_ddp._sandbox.view import is_below

_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR",
)  # fmt: skip
_CACHES_IN_HOME = ("~/.cache", "~/Library/Caches", "~/.triton", "~/.nv")
#: Folders of these names are caches wherever they are.
CACHE_NAMES = ("__pycache__", ".pytest_cache", ".hypothesis")


def _compiler_cache() -> str:
    """Return torch.compile's folder, which by default goes by the temporary folder."""
    with suppress(KeyError, OSError):  # The user has no name, as in some containers.
        default = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        return str(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default))
    return ""


def cache_folders(project: str) -> list[str]:
    """Return those that exist. One that holds the project, or the working folder, is no cache."""
    named = [
        *map(os.environ.get, _CACHE_VARIABLES),
        *map(os.path.expanduser, _CACHES_IN_HOME),
        _compiler_cache(),
    ]
    found = {os.path.realpath(one) for one in named if one and os.path.isdir(one)}
    users = [os.path.realpath(one) for one in (project, os.getcwd(), os.path.expanduser("~"))]
    return sorted(one for one in found if not any(is_below(own, [one]) for own in users))
