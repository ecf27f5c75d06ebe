"""Pointing this process's wandb client at the service, and at nothing else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from pytest_ddp._common.environment import WANDB_ROOT, with_wandb_rank
from pytest_ddp._compat import wandb as compat
from pytest_ddp._wandb.handle import control

_FOLDERS = ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR")
_FIXED = {
    "WANDB_API_KEY": "pytest_ddp".ljust(40, "0"),
    "WANDB_ERROR_REPORTING": "false",
    # The system monitor also probes cloud metadata addresses.
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB__SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    # The client rounds these down to whole seconds, and takes 0 for its default.
    "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",
    **{
        f"WANDB__{traffic}_RETRY_{name}": value
        for traffic in ("GRAPHQL", "FILE_STREAM", "FILE_TRANSFER")
        for name, value in (("MAX", "5"), ("WAIT_MIN_SECONDS", "1"), ("WAIT_MAX_SECONDS", "1"))
    },
}


def client_variables(url: str, folder: Path) -> dict[str, str]:
    proxy = f"http://{urlsplit(url).netloc}"
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), proxy)
    proxies["no_proxy"] = f"localhost,::1,127.0.0.1,{urlsplit(url).hostname}"
    return {
        **_FIXED,
        **dict.fromkeys((WANDB_ROOT, "WANDB_BASE_URL"), url),
        **{f"WANDB_{name}": str(folder / name.lower()) for name in _FOLDERS},
        "WANDB_CREDENTIALS_FILE": str(folder / "credentials.json"),
        "NETRC": str(folder / "netrc"),
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
    }


@contextmanager
def connected(url: str, folder: Path, rank: int | None) -> Iterator[None]:
    for name in _FOLDERS:
        (folder / name.lower()).mkdir(exist_ok=True)
    ours = client_variables(url, folder)
    theirs = {k: v for k, v in os.environ.items() if k in ours or k.startswith("WANDB_")}
    compat.reset_client()
    _replace_variables(ours if rank is None else with_wandb_rank(ours, rank), ours)
    try:
        with session(url):
            yield
    finally:
        _replace_variables(theirs, ours)


@contextmanager
def session(url: str) -> Iterator[None]:
    """At its end this process's runs are finished, and its wandb service is gone."""
    compat.reset_client()
    with compat.without_error_reporting():
        try:
            yield
        finally:
            with suppress(RuntimeError):
                control(url, "DELETE", "faults")
            compat.reset_client()


def _replace_variables(new: dict[str, str], managed: dict[str, str]) -> None:
    for name in [name for name in os.environ if name in managed or name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(new)
