"""The outer pytest's side: one test stands for a file's cases on one old release."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import Declaration, declared
from pytest_ddp._cases.releases import cache, job
from pytest_ddp._cases.releases.process import Ended, ReleaseError
from pytest_ddp._cases.releases.release import OldRelease, requirements, shim_sources
from pytest_ddp._cases.releases.sandbox import Enclosure, enclosed
from pytest_ddp._config.keys import OPTIONS, item_key
from pytest_ddp._config.settings import DEFAULT_TIMEOUT


def release_items(items: Sequence[pytest.Item]) -> list["ReleaseItem"]:
    found: dict[tuple[Path, str], ReleaseItem] = {}
    for item in items:
        case, file = declared(item), item.getparent(pytest.Module)
        if case is None or file is None:
            continue
        for release in case.releases:
            pin = f"{case.package}=={release.version}"
            if (item.path, pin) not in found:
                found[item.path, pin] = ReleaseItem.from_parent(file, name=pin, release=release)
            found[item.path, pin].tests[item_key(item)] = case
    return list(found.values())


class ReleaseItem(pytest.Item):
    def __init__(self, *, release: OldRelease, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._release = release
        self.tests: dict[str, Declaration] = {}
        if self.config.pluginmanager.has_plugin("timeout"):
            self.add_marker(pytest.mark.timeout(0))  # The inner pytest times each test.

    def iter_markers_with_node(self, name: str | None = None) -> Any:
        """The file's markers are for the inner pytest, where a skipif may well differ."""
        return ((self, mark) for mark in self.own_markers if name in (None, mark.name))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} on {self.name}"

    def runtest(self) -> None:
        version = Version(self._release.version)
        blank = [table.blank_row(case, version) for case in self.tests.values()]
        self.stash[table.FOUND] = table.merged(blank)
        try:
            ended, findings = self._run(self._install())
        except ReleaseError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        rows = self.stash[table.FOUND] = table.merged([*blank, *findings.rows])
        if ended.code != 0 or findings.failures or not findings.rows:
            cause = findings.failures[0] if findings.failures else f"pytest {ended.how}"
            if lacking := re.search(r"No module named '[\w.]+'", ended.output):
                cause += f"\n{lacking[0]}: name what the release needs, in OldRelease(needs=[...])"
            pytest.fail(f"{cause}\n\n{ended.output}", pytrace=False)
        self.add_report_section("call", "stdout", ended.output)
        if not any(row.seen for row in rows):
            pytest.skip(rows[0].result.removeprefix("skipped: "))

    def _install(self) -> list[Path]:
        """What the release needs has a folder of its own, which other releases can share."""
        groups = [self.name], requirements(self._release)
        return [cache.install(self._cache(), group) for group in groups if group]

    def _run(self, folders: list[Path]) -> tuple[Ended, job.Findings]:
        config, tests = self.config, list(self.tests)
        seconds = max(config.stash[OPTIONS].timeout or 0, DEFAULT_TIMEOUT) * (len(tests) + 1)
        package, _, version = self.name.partition("==")
        with enclosed(folders, shim_sources(self._release)) as enclosure:
            path = enclosure.scratch / "job.json"
            job.write_job(path, job.Job(package, version, str(self.path), tests))
            command = self._command(enclosure, path)
            ended = enclosure.run(command, seconds, config.invocation_params.dir)
            self.add_report_section("call", "refused hosts", "\n".join(enclosure.refused))
            return ended, job.read_findings(path)

    def _command(self, enclosure: Enclosure, job_path: Path) -> list[str]:
        """The user's own arguments, with every file that pytest writes moved out of the way."""
        scratch, plugins = enclosure.scratch, self.config.pluginmanager
        ours = [f"--ddp-release-job={job_path}", f"--basetemp={scratch / 'pytest'}"]
        by_plugin = {
            "cacheprovider": [f"--override-ini=cache_dir={scratch / 'cache'}", "--lfnf=all"],
            "junitxml": [f"--junitxml={scratch / 'junit.xml'}"],
            "logging": [f"--log-file={os.devnull}"],
            "terminal": ["--no-header"],
            "xdist": ["--numprocesses=0"],
            "pytest_cov": ["--no-cov"],
        }
        ours += [
            arg for name, args in by_plugin.items() if plugins.has_plugin(name) for arg in args
        ]
        theirs = [os.fspath(arg) for arg in self.config.invocation_params.args]
        end = theirs.index("--") if "--" in theirs else len(theirs)
        return [sys.executable, "-m", "pytest", *theirs[:end], *ours, *theirs[end:]]

    def _cache(self) -> Path:
        config = self.config
        if given := config.getoption("ddp_release_cache"):
            return config.invocation_params.dir / os.path.expanduser(str(given))
        if given := config.getini("ddp_release_cache"):
            return config.rootpath / os.path.expanduser(str(given))
        if hasattr(config, "cache"):
            return config.cache.mkdir("ddp-releases")
        return config.rootpath / ".pytest_cache" / "d" / "ddp-releases"
