"""A rank's tests: collecting them again where it must, and finding the one that is named to it."""

import zlib
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_ddp._common import modules
from pytest_ddp._common.environment import update_environ
from pytest_ddp._common.text import abbreviate_list, first_line, without_addresses
from pytest_ddp._common.unpatched import os
from pytest_ddp._config.keys import COLLECTED, IS_RANK, item_key, tests_by_function
from pytest_ddp._config.markers import uses_ranks
from pytest_ddp._gpu import pytests_view
from pytest_ddp._protocol.replies import NOT_COLLECTED, RankOutcome
from pytest_ddp._protocol.requests import CollectionStart, Recollect

#: Options that would make this pytest write the controller's files, or leave tests out.
_OVERRIDES = {
    "numprocesses": 0, "dist": "no", "distload": False, "tx": [], "looponfail": False,
    "xmlpath": None, "report_log": None, "htmlpath": None, "pastebin": None, "debug": None,
    "log_file_mode": "a", "cacheclear": False, "lf": False, "stepwise": False,
    "stepwise_skip": False, "stepwise_reset": False, "usepdb": False,
    "maxfail": 0,
}  # fmt: skip


class CollectedTests:
    """A rank's tests, by the keys under which the controller knows them."""

    def __init__(self, items: Iterable[pytest.Item], *, own_collection: bool = False) -> None:
        self._items = {item_key(item): item for item in items}
        self._own_collection = own_collection
        #: By file, why it could not be collected.
        self.errors: dict[str, str] = {}
        #: By file, the reason that it gave for skipping all its tests.
        self.skips: dict[str, str] = {}
        self._unknown_to_controller: dict[str, list[str]] = {}

    def get(self, key: str | None) -> pytest.Item | None:
        return self._items.get(key or "")

    def pair_with(self, start: CollectionStart) -> None:
        """Match the tests whose ids depend on the rank by position, and note those left over.

        An id may also depend on the GPUs, as `[cuda]` in pytest and `[cpu]` here. So a rank that
        may see other GPUs gives such tests up, and they are tried in ranks that see pytest's.
        """
        items = dict(self._items)
        has_same_gpus = not start.has_seen_gpus or pytests_view.is_shown()
        for function, own in tests_by_function(items.values()).items():
            theirs = start.tests.get(function, [])
            if len(own) == len(theirs) and set(own) != set(theirs):
                tests = [self._items.pop(key) for key in own]
                if has_same_gpus:
                    self._items.update(zip(theirs, tests, strict=True))
            elif extra := [key for key in set(own).difference(theirs) if uses_ranks(items[key])]:
                self._unknown_to_controller.setdefault(_file_of(function), []).extend(sorted(extra))

    def take_warning(self, key: str) -> str:
        """Say, once for each file, which of its tests exist in ranks only and so never run."""
        extra = self._unknown_to_controller.pop(_file_of(key), None)
        if not extra:
            return ""
        return (
            f"pytest-ddp does not run {abbreviate_list(extra)}: only ranks collect that, since "
            "pytest itself has no RANK or WORLD_SIZE; use ddp.rank and ddp.world_size in the test"
        )

    def explain_missing(self, rank: int, key: str) -> RankOutcome:
        """Return the outcome of setting up a test that this rank does not have."""
        if (reason := self.skips.get(_file_of(key))) is not None:
            return RankOutcome(rank, "skipped", reason)
        if error := self.errors.get(_file_of(key)) or "\n".join(self.errors.values()):
            summary = "could not collect the tests again"
            return RankOutcome(rank, "failed", summary, details=error, fatal=True)
        return RankOutcome(rank, "failed", NOT_COLLECTED, fatal=True)

    def describe_parameters(self, item: pytest.Item) -> dict[str, str]:
        """Describe each parameter by a text that is equal on two ranks if the values are."""
        if not self._own_collection or not hasattr(item, "callspec"):
            return {}
        return {name: _describe(value) for name, value in item.callspec.params.items()}


def _file_of(key: str) -> str:
    return key.partition("::")[0]


def _describe(value: object) -> str:
    try:
        has_own_repr = type(value).__repr__ is not object.__repr__
        text = without_addresses(repr(value if has_own_repr else getattr(value, "__dict__", value)))
    except Exception:
        return "a value with no repr"
    start = first_line(text, 60)
    return text if start == text else f"{start} (checksum {zlib.crc32(ascii(text).encode()):x})"


TakeOver = Callable[[pytest.Session, CollectedTests], NoReturn]


def collect_again(request: Recollect, take_over: TakeOver) -> str:
    """Run pytest, and call `take_over` in place of its tests. Return why that did not happen."""
    if request.start is not None:
        update_environ(request.start.variables)
        modules.apply_seeds(request.start.seeds)
    # Pytest's header and its count of tests are of no use in a test's captured output.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    restore_gpus = pytests_view.show()

    def take_over_with_own_gpus(session: pytest.Session, tests: CollectedTests) -> NoReturn:
        restore_gpus()
        take_over(session, tests)

    code = pytest.main(request.args, plugins=[_Recollection(request, take_over_with_own_gpus)])
    return f"pytest ended with exit code {int(code)} before it ran a test"


class _Recollection:
    """A plugin that steers pytest through collection."""

    def __init__(self, request: Recollect, take_over: TakeOver) -> None:
        self._request = request
        self._take_over = take_over
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._errors: dict[str, str] = {}
        self._skips: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        # pytest-cov starts here, and would erase the data that other ranks have written.
        early_config.known_args_namespace.cov_source = []
        early_config.stash[IS_RANK] = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        overrides = _OVERRIDES | self._request.options
        vars(config.option).update({k: v for k, v in overrides.items() if k in config.option})
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._files = {session.config.rootpath / file for file in self._request.files}
        self._folders = {folder for file in self._files for folder in file.parents}
        if self._request.workerinput is not None:
            vars(session.config).update(workerinput=self._request.workerinput, workeroutput={})

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = collection_path in self._files or collection_path in self._folders
        return None if wanted or collection_path.name == "__init__.py" else True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.fspath] = report.longreprtext
        elif isinstance(report.longrepr, tuple):
            self._skips[report.fspath] = report.longrepr[2].removeprefix("Skipped: ")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        items = [item for item in session.config.stash[COLLECTED] if item.path in self._files]
        tests = CollectedTests(items, own_collection=True)
        tests.errors, tests.skips = self._errors, self._skips
        if self._request.start is not None:
            tests.pair_with(self._request.start)
        self._take_over(session, tests)
