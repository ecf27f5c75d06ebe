"""The surroundings of an old release: its path, a home of its own, and no way out."""

import json
import os
import shutil
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_ddp._cases.releases import startup, supervisor
from pytest_ddp._cases.releases.process import Ended, run
from pytest_ddp._common.environment import without_launcher

#: Variables that lead to the user's own files and services, or describe the outer test run.
_DROPPED = (
    "XDG_", "WANDB_", "NETRC", "SENTRY_", "KUBE", "HF_HOME", "TORCH_HOME", "PYTEST_XDIST_",
    "PYTEST_CURRENT_TEST", "SPELL_", "COV_CORE_", "COVERAGE_PROCESS_", supervisor.IN_NAMESPACE,
)  # fmt: skip


@dataclass(frozen=True)
class Enclosure:
    scratch: Path
    environ: dict[str, str]

    def run(self, command: Sequence[str], timeout: float, cwd: Path) -> Ended:
        return run(command, timeout, environ=self.environ, cwd=cwd, offline=True)

    @property
    def refused(self) -> list[str]:
        """The hosts that Python code has been kept from."""
        log = self.scratch / "startup" / startup.REFUSED
        return sorted(set(log.read_text().splitlines())) if log.exists() else []


@contextmanager
def enclosed(folders: Sequence[Path], shims: Mapping[str, object]) -> Iterator[Enclosure]:
    # Not under pytest's basetemp: sockets are made in here, and their paths must be short.
    scratch = tempfile.TemporaryDirectory(prefix="ddp-", ignore_cleanup_errors=True)
    with scratch as name, socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        root = Path(name)
        for part in ("startup", "home", "tmp"):
            (root / part).mkdir()
        shutil.copy(startup.__file__, root / "startup" / "sitecustomize.py")
        plan = {"folders": list(map(str, folders)), "shims": shims}
        (root / "startup" / startup.PLAN).write_text(json.dumps(plan))
        yield Enclosure(root, _environ(root, folders) | _proxies(dead_end.getsockname()[1]))


def _environ(root: Path, folders: Sequence[Path]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in without_launcher(os.environ).items()
        if not name.startswith(_DROPPED) and not name.lower().endswith("_proxy")
    }
    path = [root / "startup", *folders, kept.get("PYTHONPATH")]
    return kept | {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "tmp"),
        "WANDB_ERROR_REPORTING": "false",
    }


def _proxies(port: int) -> dict[str, str]:
    """A port that refuses. The user's own proxy may be on loopback, and would be a way out."""
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{port}")
    proxies["no_proxy"] = "localhost,127.0.0.1,::1"
    return proxies | {name.upper(): value for name, value in proxies.items()}
