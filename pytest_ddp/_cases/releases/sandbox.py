"""Isolating an old release: it gets its own path and home folder, and no network."""

import json
import os
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_ddp._cases.releases import startup, supervisor
from pytest_ddp._cases.releases.supervisor import CommandResult, run
from pytest_ddp._common import socket_guard
from pytest_ddp._common.environment import NOWHERE, proxy_variables, without_launcher

#: These variables lead to the user's own files and services, or describe the outer test run.
_DROPPED_PREFIXES = (
    "XDG_", "WANDB_", "NETRC", "SENTRY_", "KUBE", "HF_HOME", "TORCH_HOME", "PYTEST_XDIST_",
    "PYTEST_CURRENT_TEST", "SPELL_", "COV_CORE_", "COVERAGE_PROCESS_", supervisor.IN_NAMESPACE,
)  # fmt: skip


@dataclass(frozen=True)
class ReleaseSandbox:
    """The folder and the environment in which commands run on an old release."""

    #: A temporary folder, which is removed with the sandbox.
    scratch: Path
    environ: dict[str, str]

    def run(self, command: Sequence[str], timeout: float, cwd: Path) -> CommandResult:
        return run(command, timeout, environ=self.environ, cwd=cwd, offline=True)

    @property
    def refused_hosts(self) -> list[str]:
        """The hosts that the guard in `startup` has kept Python code from reaching."""
        log = self.scratch / "startup" / startup.REFUSED_FILE
        return sorted(set(log.read_text().splitlines())) if log.exists() else []


@contextmanager
def open_sandbox(folders: Sequence[Path], shims: Mapping[str, object]) -> Iterator[ReleaseSandbox]:
    """Yield a sandbox whose Python processes import from `folders` first, and apply `shims`."""
    # This is not under pytest's basetemp, because Unix sockets in it must have short paths.
    scratch = tempfile.TemporaryDirectory(prefix="ddp-", ignore_cleanup_errors=True)
    with scratch as name:
        root = Path(name)
        for part in ("startup", "home", "tmp"):
            (root / part).mkdir()
        shutil.copy(startup.__file__, root / "startup" / "sitecustomize.py")
        shutil.copy(socket_guard.__file__, root / "startup" / f"{startup.GUARD_MODULE}.py")
        plan = {"folders": list(map(str, folders)), "shims": shims}
        (root / "startup" / startup.PLAN_FILE).write_text(json.dumps(plan))
        # The user's own proxy may be on loopback, where it would be a way out.
        yield ReleaseSandbox(root, _environ(root, folders) | proxy_variables(NOWHERE))


def _environ(root: Path, folders: Sequence[Path]) -> dict[str, str]:
    """Return this process's environment, with the user's own folders and proxies taken out."""
    kept = {
        name: value
        for name, value in without_launcher(os.environ).items()
        if not name.startswith(_DROPPED_PREFIXES) and not name.lower().endswith("_proxy")
    }
    path = [root / "startup", *folders, kept.get("PYTHONPATH")]
    return kept | {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "tmp"),
        "WANDB_ERROR_REPORTING": "false",
    }
