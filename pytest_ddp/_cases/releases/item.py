"""In the outer pytest, one `ReleaseItem` stands for a file's cases on one old release."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import Declaration, declaration_of
from pytest_ddp._cases.releases import cache, job
from pytest_ddp._cases.releases.process import CommandResult, ReleaseError
from pytest_ddp._cases.releases.release import OldRelease, requirements, shim_sources
from pytest_ddp._cases.releases.sandbox import Sandbox, open_sandbox
from pytest_ddp._config.keys import OPTIONS, item_key
from pytest_ddp._config.settings import DEFAULT_TIMEOUT


def release_items(items: Sequence[pytest.Item]) -> list["ReleaseItem"]:
    """Return a test for each pair of a file and an old release that the cases in `items` name."""
    found: dict[tuple[Path, str], ReleaseItem] = {}
    for item in items:
        case, file = declaration_of(item), item.getparent(pytest.Module)
        if case is None or file is None:
            continue
        for release in case.releases:
            pin = f"{case.package}=={release.version}"
            if (item.path, pin) not in found:
                found[item.path, pin] = ReleaseItem.from_parent(file, name=pin, release=release)
            found[item.path, pin].tests[item_key(item)] = case
    return list(found.values())


class ReleaseItem(pytest.Item):
    """A test, named like "wandb==0.8.25", that installs that release and runs a pytest on it."""

    def __init__(self, *, release: OldRelease, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._release = release
        #: The case of each test to run, by the test's `item_key`.
        self.tests: dict[str, Declaration] = {}
        if self.config.pluginmanager.has_plugin("timeout"):
            self.add_marker(pytest.mark.timeout(0))  # The inner pytest times each test.

    def iter_markers_with_node(self, name: str | None = None) -> Any:
        """Hide the file's markers from the outer pytest.

        They are for the inner one, where a `skipif` may well come out differently.
        """
        return ((self, mark) for mark in self.own_markers if name in (None, mark.name))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name} on {self.name}"

    def runtest(self) -> None:
        """Fail if any inner test failed or none ran, and skip if none replayed the bug."""
        version = Version(self._release.version)
        blank = [table.blank_row(case, version) for case in self.tests.values()]
        self.stash[table.RELEASE_ROWS] = table.merged(blank)
        try:
            result, findings = self._run_inner_pytest(self._install())
        except ReleaseError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        rows = self.stash[table.RELEASE_ROWS] = table.merged([*blank, *findings.rows])
        if result.code != 0 or findings.failures or not findings.rows:
            pytest.fail(_describe_failure(result, findings), pytrace=False)
        self.add_report_section("call", "stdout", result.output)
        if not any(row.observations for row in rows):
            pytest.skip(rows[0].result.removeprefix("skipped: "))

    def _install(self) -> list[Path]:
        """Install the release and its needs, and return their folders.

        The needs have a folder of their own, so that other releases can share it.
        """
        folders = [cache.install(self._cache_folder(), [self.name])]
        if needs := requirements(self._release):
            folders.append(cache.install(self._cache_folder(), needs))
        return folders

    def _run_inner_pytest(self, folders: list[Path]) -> tuple[CommandResult, job.Findings]:
        """Run this item's tests in a sandbox that has `folders` first on its path."""
        config, tests = self.config, list(self.tests)
        # This allows each test its full time limit, and one more for start-up.
        seconds = max(config.stash[OPTIONS].timeout or 0, DEFAULT_TIMEOUT) * (len(tests) + 1)
        package, _, version = self.name.partition("==")
        with open_sandbox(folders, shim_sources(self._release)) as sandbox:
            path = sandbox.scratch / "job.json"
            job.write_job(path, job.Job(package, version, str(self.path), tests))
            command = self._inner_command(sandbox, path)
            result = sandbox.run(command, seconds, config.invocation_params.dir)
            self.add_report_section("call", "refused hosts", "\n".join(sandbox.refused_hosts))
            return result, job.read_findings(path)

    def _inner_command(self, sandbox: Sandbox, job_path: Path) -> list[str]:
        """Return the user's own pytest command, with every file that it writes redirected."""
        scratch, plugins = sandbox.scratch, self.config.pluginmanager
        ours = [f"--ddp-release-job={job_path}", f"--basetemp={scratch / 'pytest'}"]
        by_plugin = {
            "cacheprovider": [f"--override-ini=cache_dir={scratch / 'cache'}", "--lfnf=all"],
            "junitxml": [f"--junitxml={scratch / 'junit.xml'}"],
            "logging": [f"--log-file={os.devnull}"],
            "terminal": ["--no-header"],
            "xdist": ["--numprocesses=0"],
            "pytest_cov": ["--no-cov"],
        }
        for plugin, arguments in by_plugin.items():
            if plugins.has_plugin(plugin):
                ours += arguments
        theirs = [os.fspath(arg) for arg in self.config.invocation_params.args]
        end = theirs.index("--") if "--" in theirs else len(theirs)
        return [sys.executable, "-m", "pytest", *theirs[:end], *ours, *theirs[end:]]

    def _cache_folder(self) -> Path:
        """Return the folder that the option or the ini key names, or else one in pytest's cache."""
        config = self.config
        if given := config.stash[OPTIONS].release_cache:
            return Path(given)
        if hasattr(config, "cache"):
            return config.cache.mkdir("ddp-releases")
        return config.rootpath / ".pytest_cache" / "d" / "ddp-releases"


def _describe_failure(result: CommandResult, findings: job.Findings) -> str:
    """Give the inner pytest's first failure, a hint if a module is missing, and all its output."""
    cause = findings.failures[0] if findings.failures else f"pytest {result.ending}"
    if missing := re.search(r"No module named '[\w.]+'", result.output):
        cause += f"\n{missing[0]}: name what the release needs, in OldRelease(needs=[...])"
    return f"{cause}\n\n{result.output}"
