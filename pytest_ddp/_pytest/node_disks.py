"""Making the disks of virtual nodes, which last as long as their test or their sandbox."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import pytest

from pytest_ddp._common.environment import NODE_DISKS
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.settings import Layout, Settings
from pytest_ddp._protocol.encoding import decode, encode
from pytest_ddp._protocol.sandbox import NodeDisk, Sandbox
from pytest_ddp._pytest import sandboxes
from pytest_ddp._run.supervisor import RequestResult
from pytest_ddp._sandbox import node_disk
from pytest_ddp._sandbox.view import cache_folders

#: Besides the temporary folder, these are a node's own on a cluster.
_LOCAL_FOLDERS = ("/var/tmp", "/dev/shm")


class NodeDisks:
    """Tells ranks where their nodes' disks are, and owns those of the runs that have no sandbox."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        #: Takes the place of a sandbox for the current test, once it has asked for nodes.
        self._own: Sandbox | None = None

    @property
    def in_use(self) -> bool:
        return self._own is not None

    def prepare(self, layout: Layout, sandbox: Sandbox | None) -> dict[str, str]:
        """Get the disks ready for a run, and return the variable by which its ranks find them."""
        if not layout.node_names:
            return {}
        base = sandbox or self._own or self._open()
        node_disk.forget_misses(base.folder)
        folder = _folder_of_ranks(layout, base)
        if not folder.exists():
            with sandboxes.naming_full_disk(folder):
                folder.mkdir()
                self._make(layout, base, folder)
        return {NODE_DISKS: str(folder)}

    def around(self, layout: Layout, sandbox: Sandbox | None) -> Sandbox | None:
        """Return the sandbox that would keep a prepared run's coverage from its usual place."""
        return sandbox or (None if layout.shared_disk else self._own)

    def explained(self, result: RequestResult, settings: Settings) -> RequestResult:
        """Add to a failure's notes what the layout of the nodes may have to do with it."""
        base, verdict = settings.sandbox or self._own, result.verdict
        if base is None or verdict.status != "failed" or not settings.layout.node_names:
            return result
        failures = {rank: cause.outcome.summary for cause in verdict.causes for rank in cause.ranks}
        first, text = verdict.causes[0].outcome, ""
        with suppress(FileNotFoundError):  # No rank has been started.
            own = decode((_folder_of_ranks(settings.layout, base) / str(first.rank)).read_bytes())
            text = node_disk.explain_native_miss(cast(Sandbox, own), first.summary)
        if text := text or node_disk.explain_misses(base.folder, failures):
            return replace(result, verdict=replace(verdict, notes=[*verdict.notes, f"\n{text}"]))
        return result

    def close(self) -> None:
        """Remove the current test's disks. Its ranks must be gone."""
        own, self._own = self._own, None
        if own is not None:
            try:
                sandboxes.hand_over_coverage(self._config, own)
            finally:
                sandboxes.remove_folder(Path(own.folder))

    def _open(self) -> Sandbox:
        folder = str(sandboxes.new_temporary_name())
        os.mkdir(folder, 0o700)
        caches = tuple(cache_folders(str(self._config.rootpath)))
        self._own = Sandbox(folder, folder, caches, None)
        return self._own

    def _make(self, layout: Layout, base: Sandbox, folder: Path) -> None:
        """Make each node's folders, and write down each rank's sandbox in `folder`."""
        names, is_sandboxed = layout.node_names, base is not self._own
        views = dict.fromkeys(names, base.folder)
        for name in () if layout.shared_disk else names[1:]:
            views[name] = f"{base.folder}/disk-{name}"
            if not os.path.isdir(views[name]):
                view = sandboxes.copy_view(base.folder, Path(views[name]))
                if base.job_folder:  # So not even what native code writes there shows through.
                    view.hide(base.job_folder)
                    with view.changing(base.job_folder, "absence") as empty:
                        os.mkdir(empty)
        basetemp = base.basetemp if is_sandboxed else compat.basetemp(self._config)
        private = tuple(map(str, filter(None, (basetemp, base.job_folder))))
        for rank, node in enumerate(layout.node_ranks):
            name = names[node]
            roots = self._roots(temporary := f"{base.temporary}/{name}")
            for own in (temporary, *roots.values()):
                os.makedirs(own, exist_ok=True)
            disk = NodeDisk(rank, name, roots, views, base.writable, private)
            has_real_files = not is_sandboxed and views[name] == base.folder
            shared = (*base.shared, "") if has_real_files else base.shared
            (folder / str(rank)).write_bytes(encode(replace(base, shared=shared, node=disk))[0])

    def _roots(self, own: str) -> dict[str, str]:
        """Map each folder whose new names are a node's own to where that node has them."""
        roots = dict.fromkeys((tempfile.gettempdir(), "/tmp"), own)
        roots |= {
            root: own + root.replace("/", "-") for root in _LOCAL_FOLDERS if root not in roots
        }
        roots |= {os.path.realpath(root): folder for root, folder in roots.items()}
        project = {str(self._config.rootpath), os.getcwd()}
        return {root: folder for root, folder in roots.items() if root not in project}


def _folder_of_ranks(layout: Layout, base: Sandbox) -> Path:
    ranks = "-".join(map(str, layout.node_ranks))
    return Path(base.temporary, f"ranks-{ranks}-{'shared' if layout.shared_disk else 'own'}")
