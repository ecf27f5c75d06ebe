"""Installing old releases into a cache, with a folder for each set of requirements.

A folder gets its final name only once it is complete, so an interrupted install is never used.
"""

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

from pytest_ddp._cases.releases.supervisor import ReleaseError, run

INSTALL_TIMEOUT = 900.0
_PIP_ARGUMENTS = ("install", "--no-deps", "--no-input", "--disable-pip-version-check")
#: The last pip that accepts metadata such as `torch>=1.7.*`, which many old releases have.
_OLD_PIP = "pip==24.0"


def install(cache: Path, requirements: Sequence[str], timeout: float = INSTALL_TIMEOUT) -> Path:
    """Return the folder that holds exactly these requirements, and install them if need be.

    A lock file makes concurrent callers wait for a single install.
    """
    folder = cache / _folder_name(requirements)
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock", timeout=timeout):
            if not folder.is_dir():
                _run_pip(folder, requirements, timeout)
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


def _run_pip(folder: Path, requirements: Sequence[str], timeout: float) -> None:
    """Install into a staging folder, and then rename it. The caller holds the folder's lock.

    If today's pip rejects a release's metadata, `_OLD_PIP` is put into the cache and tries again.
    """
    prefix = f"{folder.name}.partial-"
    for interrupted in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    # The name is new each time, in case the pip of an interrupted install is still writing.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as staging:
        target = Path(staging, "site")
        pip = [sys.executable, "-m", "pip", *_PIP_ARGUMENTS, "--target", str(target), *requirements]
        result = run(pip, timeout)
        is_too_old = result.code != 0 and "invalid metadata" in result.output
        if is_too_old and _OLD_PIP not in requirements:
            old_pip = str(install(folder.parent, [_OLD_PIP], timeout))
            result = run(pip, timeout, environ={**os.environ, "PYTHONPATH": old_pip})
        if result.code != 0:
            raise ReleaseError(
                f"could not install {', '.join(requirements)}: pip {result.ending}\n\n"
                f"{result.output}"
            )
        target.mkdir(exist_ok=True)  # Environment markers may have left nothing to install.
        target.rename(folder)


def _folder_name(requirements: Sequence[str]) -> str:
    """Return a readable name that is unique to the requirements, the Python and the platform."""
    identity = [sys.implementation.cache_tag, sysconfig.get_platform(), *requirements]
    digest = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:12]
    return re.sub(r"[^\w.]+", "-", requirements[0])[:40] + f"-{digest}"
