"""Installed releases, a folder each. A folder that has its final name is complete."""

import hashlib
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_ddp._cases.releases.process import ReleaseError, run

INSTALL_TIMEOUT = 900.0
_PIP = ("install", "--no-deps", "--no-input", "--disable-pip-version-check")
#: The last that accepts metadata such as `torch>=1.7.*`, which many old releases have.
_OLD_PIP = "pip==24.0"


def install(cache: Path, requirements: Sequence[str], timeout: float = INSTALL_TIMEOUT) -> Path:
    """The folder that holds exactly these requirements."""
    folder = cache / _name(requirements)
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock", timeout=timeout):
            if not folder.is_dir():
                _install(folder, requirements, timeout)
    except Timeout:
        raise ReleaseError(
            f"another process has held {folder}.lock for {timeout:g} s; end it, or pass another "
            "--ddp-release-cache"
        ) from None
    except OSError as error:
        raise ReleaseError(
            f"cannot write to the cache of releases ({error}); pass another --ddp-release-cache"
        ) from None
    return folder


def _install(folder: Path, requirements: Sequence[str], timeout: float) -> None:
    prefix = f"{folder.name}.partial-"
    for interrupted in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    # A new name each time, in case the pip of an interrupted install is still writing.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as staging:
        target = Path(staging, "site")
        pip = [sys.executable, "-m", "pip", *_PIP, "--target", str(target), *requirements]
        ended = run(pip, timeout)
        if ended.code != 0 and "invalid metadata" in ended.output and _OLD_PIP not in requirements:
            old_pip = str(install(folder.parent, [_OLD_PIP], timeout))
            ended = run(pip, timeout, environ={**os.environ, "PYTHONPATH": old_pip})
        if ended.code != 0:
            raise ReleaseError(
                f"could not install {', '.join(requirements)}: pip {ended.how}\n\n{ended.output}"
            )
        target.mkdir(exist_ok=True)  # Environment markers may have left nothing to install.
        target.rename(folder)


def _name(requirements: Sequence[str]) -> str:
    identity = [sys.implementation.cache_tag, sysconfig.get_platform(), *requirements]
    digest = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:12]
    return re.sub(r"[^\w.]+", "-", requirements[0])[:40] + f"-{digest}"
