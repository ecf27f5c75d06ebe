"""Running a file's cases on one old release: the outer pytest's side, and the inner one's.

In the outer pytest a `ReleaseItem` stands for them, and in the inner one `InnerSession` selects and
records them. The two talk through JSON files: the job, and the results beside it.
"""

import json
import os
import re
import sys
from collections.abc import Generator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from pytest_ddp._cases import table
from pytest_ddp._cases.declaration import (
    Declaration,
    OldRelease,
    declaration_of,
    installed_version,
    requirements,
    shim_sources,
)
from pytest_ddp._cases.releases import cache
from pytest_ddp._cases.releases.sandbox import open_sandbox
from pytest_ddp._cases.releases.supervisor import IN_NAMESPACE, CommandResult, ReleaseError
from pytest_ddp._common.text import first_line
from pytest_ddp._config.keys import OPTIONS, item_key
from pytest_ddp._config.settings import DEFAULT_TIMEOUT

_RESULTS = ".results"
_NO_NAMESPACE_NOTE = (
    "This system grants no network namespace: old releases were kept to loopback only by a guard "
    "on Python's sockets and by proxy variables, both of which native code can ignore."
)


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
            folders = [cache.install(self._cache_folder(), [self.name])]
            if needs := requirements(self._release):  # In a folder that other releases can share.
                folders.append(cache.install(self._cache_folder(), needs))
        except ReleaseError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        result, inner_rows, failures = self._run_inner_pytest(folders)
        rows = self.stash[table.RELEASE_ROWS] = table.merged([*blank, *inner_rows])
        if result.code != 0 or failures or not inner_rows:
            cause = failures[0] if failures else f"pytest {result.ending}"
            if missing := re.search(r"No module named '[\w.]+'", result.output):
                cause += f"\n{missing[0]}: name what the release needs, in OldRelease(needs=[...])"
            pytest.fail(f"{cause}\n\n{result.output}", pytrace=False)
        self.add_report_section("call", "stdout", result.output)
        if not any(row.observations for row in rows):
            pytest.skip(rows[0].result.removeprefix("skipped: "))

    def _run_inner_pytest(
        self, folders: list[Path]
    ) -> tuple[CommandResult, list[table.CaseRow], list[str]]:
        """Run the tests with `folders` first on the path. Also return their rows and failures."""
        config, tests = self.config, list(self.tests)
        # This allows each test its full time limit, and one more for start-up.
        seconds = max(config.stash[OPTIONS].timeout or 0, DEFAULT_TIMEOUT) * (len(tests) + 1)
        with open_sandbox(folders, shim_sources(self._release)) as sandbox:
            job = sandbox.scratch / "job.json"
            job.write_text(json.dumps([self.name, str(self.path), tests]))
            command = self._inner_command(sandbox.scratch, job)
            result = sandbox.run(command, seconds, config.invocation_params.dir)
            self.add_report_section("call", "refused hosts", "\n".join(sandbox.refused_hosts))
            try:
                rows, failures = json.loads(job.with_suffix(_RESULTS).read_text())
            except (OSError, ValueError):  # The inner pytest has crashed.
                rows, failures = [], []
        return result, [table.CaseRow(**row) for row in rows], failures

    def _inner_command(self, scratch: Path, job: Path) -> list[str]:
        """Return the user's own pytest command, with every file that it writes redirected."""
        ours = [f"--ddp-release-job={job}", f"--basetemp={scratch / 'pytest'}"]
        by_plugin = {
            "cacheprovider": [f"--override-ini=cache_dir={scratch / 'cache'}", "--lfnf=all"],
            "junitxml": [f"--junitxml={scratch / 'junit.xml'}"],
            "logging": [f"--log-file={os.devnull}"],
            "terminal": ["--no-header"],
            "xdist": ["--numprocesses=0"],
            "pytest_cov": ["--no-cov"],
        }
        for plugin, arguments in by_plugin.items():
            if self.config.pluginmanager.has_plugin(plugin):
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


class InnerSession:
    """A pytest plugin that limits the inner pytest to one job, and writes down its results."""

    def __init__(self, config: pytest.Config, job: Path) -> None:
        pin, file, self._tests = json.loads(job.read_text())
        self._results = job.with_suffix(_RESULTS)
        self._rows: list[dict[str, Any]] = []
        #: One line for each test that failed.
        self._failures: list[str] = []
        package, _, version = pin.partition("==")
        if (found := installed_version(package)) != Version(version):
            raise pytest.UsageError(
                f"{package} {found} hides the wanted release {version}, by coming earlier "
                "on sys.path; take its folder out of pytest's pythonpath"
            )
        config.args[:] = [file]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Keep exactly the job's tests, after every other plugin has changed the list."""
        yield
        found = {item_key(item): item for item in items}
        if missing := [test for test in self._tests if test not in found]:
            self._failures.append(
                f"{missing[0]} was not collected on this release; a test needs the same name and "
                "parameters on every release"
            )
        items[:] = [found[test] for test in self._tests if test in found]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        notes = [] if IN_NAMESPACE in os.environ else [_NO_NAMESPACE_NOTE]
        self._rows += [asdict(row) | {"notes": notes} for row in table.rows_of(report)]
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = first_line(crash.message if crash else report.longreprtext)
            self._failures.append(f"{report.nodeid.partition('::')[2]}: {message}")

    def pytest_sessionfinish(self) -> None:
        self._results.write_text(json.dumps([self._rows, self._failures]))
