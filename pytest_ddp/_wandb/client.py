"""Pointing this process's wandb client at the mock server, and at nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from pytest_ddp._common.environment import (
    WANDB_FOLDERS,
    WANDB_QUIET,
    WANDB_ROOT,
    proxy_variables,
    with_wandb_rank,
)
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import wandb as compat
from pytest_ddp._wandb.handle import send_command

_FIXED_VARIABLES = {
    **WANDB_QUIET,
    "WANDB__SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",
}


def client_variables(url: str, folder: Path) -> dict[str, str]:
    """Return the variables that send the client to `url`, and keep its files in `folder`.

    The server is also named as the proxy, so that it can refuse requests for other hosts.
    """
    address = urlsplit(url)
    return {
        **_FIXED_VARIABLES,
        WANDB_ROOT: url,
        "WANDB_BASE_URL": url,
        **{name: str(folder / name.removeprefix("WANDB_").lower()) for name in WANDB_FOLDERS},
        "WANDB_CREDENTIALS_FILE": str(folder / "credentials.json"),
        "NETRC": str(folder / "netrc"),
        **proxy_variables(f"http://{address.netloc}", str(address.hostname)),
    }


@contextmanager
def connected(url: str, folder: Path, rank: int | None) -> Iterator[None]:
    """Run a `session` with the client's variables set, and then restore the user's own."""
    ours = client_variables(url, folder)
    for name in WANDB_FOLDERS:
        Path(ours[name]).mkdir(exist_ok=True)
    if rank is not None:
        ours = with_wandb_rank(ours, rank)

    def swap_in(variables: dict[str, str]) -> dict[str, str]:
        """Put these in the place of all that concern wandb, and return what was there."""
        names = [name for name in os.environ if name in ours or name.startswith("WANDB_")]
        replaced = {name: os.environ.pop(name) for name in names}
        os.environ.update(variables)
        return replaced

    compat.reset_client()
    users_own = swap_in(ours)
    try:
        with session(url):
            yield
    finally:
        swap_in(users_own)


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
