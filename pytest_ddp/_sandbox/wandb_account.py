"""Keeping every rank and script from the user's W&B account, unless the test allows it.

The variables alone are enough for that, also in child processes. But code that insists on
`mode="online"` would then fail, so in a rank or a script the client is made to log offline instead.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from pytest_ddp._common.environment import NOWHERE, WANDB_FOLDERS, WANDB_QUIET, WANDB_ROOT
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.socket_guard import is_loopback
from pytest_ddp._common.unpatched import os
from pytest_ddp._sandbox import inside

_MODE, _PROXY = "WANDB_MODE", "WANDB_HTTPS_PROXY"
#: They lead to a server of the test's own only if the test also sets the mode.
_SERVER = ("WANDB_BASE_URL", "WANDB_API_KEY")
#: Other ways to log in, or to get out.
_DROPPED = ("WANDB_IDENTITY_TOKEN_FILE", "WANDB__PROXIES", "WANDB_HTTP_PROXY")


def offline(environ: Mapping[str, str], folder: str) -> dict[str, str]:
    """Return the variables with no key and no server, and with the client's files in `folder`."""
    return {
        **{name: value for name, value in environ.items() if name not in _DROPPED},
        **WANDB_QUIET,
        **dict.fromkeys(WANDB_FOLDERS, folder),
        _MODE: "disabled" if environ.get(_MODE) == "disabled" else "offline",
        "WANDB_BASE_URL": NOWHERE,
        _PROXY: NOWHERE,  # For a server that the code names itself.
    }


def offline_unless_set(
    environ: Mapping[str, str], folder: str, at_start: Mapping[str, str]
) -> dict[str, str]:
    """Like `offline`, but keep what the running test has set since the session's start."""
    if WANDB_ROOT in environ:
        return dict(environ)
    own = {name: value for name, value in environ.items() if at_start.get(name) != value}
    if _MODE not in own or own[_MODE] in ("offline", "disabled"):
        own = {name: value for name, value in own.items() if name not in _SERVER}
    return offline(environ, folder) | own


@cache
def follow_client() -> None:
    """Adapt the settings of each run that this process's wandb client starts from now on."""

    def hook_in() -> None:
        from pytest_ddp._compat import wandb

        wandb.after_each_settings_update(_adapt)

    after_import("wandb", hook_in)


def _adapt(settings: Any) -> None:
    if os.environ.get(_PROXY) == NOWHERE and settings.mode not in ("offline", "disabled"):
        is_local = is_loopback(urlsplit(settings.base_url).hostname or "")
        has_own_server = is_local and settings.base_url != NOWHERE
        if not has_own_server or os.environ.get(_MODE) == "offline":
            settings.mode = "offline"
    # wandb's service is native code, and must be given the folder's path in the view.
    if (on_disk := inside.folder_on_disk(settings.root_dir, make=True)) != settings.root_dir:
        settings.root_dir = on_disk
