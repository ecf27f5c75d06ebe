"""This module points the process's wandb client at the mock server, and at nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from pytest_ddp._common.environment import WANDB_ROOT, replace_environ, with_wandb_rank
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import wandb as compat
from pytest_ddp._wandb.handle import send_command

#: With the prefix `WANDB_`, these name every folder in which the client keeps files.
_FOLDER_VARIABLES = ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR")
_FIXED_VARIABLES = {
    "WANDB_API_KEY": "pytest_ddp".ljust(40, "0"),
    "WANDB_ERROR_REPORTING": "false",
    # The system monitor must stay off, because it also probes cloud metadata addresses.
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB__SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    # One second is the shortest wait: the client rounds down, and takes 0 to mean its default.
    "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",
    **{
        f"WANDB__{traffic}_RETRY_{name}": value
        for traffic in ("GRAPHQL", "FILE_STREAM", "FILE_TRANSFER")
        for name, value in (("MAX", "5"), ("WAIT_MIN_SECONDS", "1"), ("WAIT_MAX_SECONDS", "1"))
    },
}


def client_variables(url: str, folder: Path) -> dict[str, str]:
    """Return the variables that send the client to `url`, and keep its files in `folder`.

    The server is also named as the proxy, so that it can refuse requests for other hosts.
    """
    proxy = f"http://{urlsplit(url).netloc}"
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), proxy)
    proxies["no_proxy"] = f"localhost,::1,127.0.0.1,{urlsplit(url).hostname}"
    return {
        **_FIXED_VARIABLES,
        WANDB_ROOT: url,
        "WANDB_BASE_URL": url,
        **{f"WANDB_{name}": str(folder / name.lower()) for name in _FOLDER_VARIABLES},
        "WANDB_CREDENTIALS_FILE": str(folder / "credentials.json"),
        "NETRC": str(folder / "netrc"),
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
    }


@contextmanager
def connected(url: str, folder: Path, rank: int | None) -> Iterator[None]:
    """Run a `session` with the client's variables set, and then restore the user's own."""
    for name in _FOLDER_VARIABLES:
        (folder / name.lower()).mkdir(exist_ok=True)
    ours = client_variables(url, folder)
    if rank is not None:
        ours = with_wandb_rank(ours, rank)
    saved = {name: value for name, value in os.environ.items() if _is_managed(name, ours)}
    compat.reset_client()
    replace_environ(_unmanaged_variables(ours) | ours)
    try:
        with session(url):
            yield
    finally:
        replace_environ(_unmanaged_variables(ours) | saved)


@contextmanager
def session(url: str) -> Iterator[None]:
    """Give the block a newly reset wandb client. The client's variables must be set already.

    At the end of the block, this process's runs are finished and its wandb service is ended.
    """
    compat.reset_client()
    with compat.without_error_reporting():
        try:
            yield
        finally:
            # Faults would hold up the runs' last requests. The server may have stopped already.
            with suppress(RuntimeError):
                send_command(url, "DELETE", "faults")
            compat.reset_client()


def _is_managed(name: str, ours: dict[str, str]) -> bool:
    """Return whether `connected` sets the user's variable of this name aside."""
    return name in ours or name.startswith("WANDB_")


def _unmanaged_variables(ours: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _is_managed(name, ours)}
