"""Private parts of pytest and pluggy."""

import ast
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch
from warnings import WarningMessage

import pytest
from _pytest import runner, threadexception, unraisableexception
from _pytest._code.code import ExceptionChainRepr, ReprFileLocation, ReprTracebackNative
from _pytest.capture import MultiCapture
from _pytest.skipping import Xfail, evaluate_xfail_marks, xfailed_key
from _pytest.unittest import TestCaseFunction
from _pytest.warnings import catch_warnings_for_item

from pytest_ddp._common.unpatched import os
from pytest_ddp._protocol.replies import Phase, XfailMark

# Items.


class _SuffixedTestCase(TestCaseFunction):
    """A unittest item whose name is no longer that of its method."""

    def _getinstance(self) -> Any:
        return self.parent.obj(self.originalname)  # type: ignore[union-attr]

    def setup(self) -> None:
        """Before 8.2, pytest makes the instance here, from the item's name."""
        if hasattr(TestCaseFunction, "_getinstance"):
            super().setup()
            return
        name, self.name = self.name, self.originalname
        try:
            super().setup()
        finally:
            self.name = name


def with_id_suffix(item: pytest.Function, suffix: str) -> pytest.Function:
    """Make a second item for the same test. Unlike parametrize, it works for unittest classes."""
    name = f"{item.name[:-1]}-{suffix}]" if item.name.endswith("]") else f"{item.name}[{suffix}]"
    kind = _SuffixedTestCase if type(item) is TestCaseFunction else type(item)
    twin = kind.from_parent(
        item.parent,
        name=name,
        originalname=item.originalname,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
        keywords=dict(item.keywords),
    )
    twin.own_markers[:] = item.own_markers
    nodeid = item.nodeid.removesuffix(item.name) + name
    if hasattr(item, "_id"):
        from _pytest.nodeid import coerce_node_id

        twin._id = coerce_node_id(nodeid)
    return twin


def uses_fixture(item: pytest.Item, name: str, module: str) -> bool:
    """Say whether `item` gets `module`'s fixture, and not something else of the same name."""
    if name not in getattr(item, "fixturenames", ()) or not hasattr(item, "_fixtureinfo"):
        return False
    for definition in reversed(item._fixtureinfo.name2fixturedefs.get(name, ())):
        if definition.func.__module__ == module:
            return True
        if name not in definition.argnames:
            break
    return False


def function_scoped_homes(item: pytest.Function) -> set[str]:
    """Return the modules that define the test's function-scoped fixtures."""
    info = item._fixtureinfo
    used = [info.name2fixturedefs[n][-1] for n in info.argnames if n in info.name2fixturedefs]
    return {each.func.__module__ for each in used if each.scope == "function"} - {"_pytest.python"}


def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def prepare_item(item: pytest.Item) -> None:
    """Make an item ready to run, also if it has run before."""
    if getattr(item, "_request", None) is False:
        item._initrequest()  # type: ignore[attr-defined]
    item._report_sections.clear()
    item.user_properties.clear()


def release_item(item: pytest.Item) -> None:
    """Let go of the test's fixture values, as pytest's own protocol does."""
    if hasattr(item, "_request"):
        item._request = False
        # Not None, since plugins read it for each report, and a wider scope's may yet follow.
        item.funcargs = {}  # type: ignore[attr-defined]


def renew_item(item: pytest.Item) -> None:
    """Make an item that has been torn down as it was before it first ran."""
    restore_phases(item)
    release_item(item)
    prepare_item(item)


@contextmanager
def records_kept(item: pytest.Item) -> Iterator[None]:
    """Give the item back, after the block, the output and the properties that it has now."""
    sections, properties = list(item._report_sections), list(item.user_properties)
    try:
        yield
    finally:
        item._report_sections[:], item.user_properties[:] = sections, properties


def run_phase(
    item: pytest.Item, when: Phase, **arguments: object
) -> tuple[pytest.CallInfo[None], pytest.TestReport]:
    """Run one phase through all of its hooks, and return its report without logging it."""
    hook = getattr(item.ihook, f"pytest_runtest_{when}")
    call = pytest.CallInfo.from_call(
        lambda: hook(item=item, **arguments), when, (pytest.exit.Exception, KeyboardInterrupt)
    )
    return call, item.ihook.pytest_runtest_makereport(item=item, call=call)


def take_sections(item: pytest.Item) -> list[list[str]]:
    """Remove the report sections that the item has gathered, and return their keys and texts."""
    sections = [[key, text] for _, key, text in item._report_sections]
    item._report_sections.clear()
    return sections


def tear_down_to(session: pytest.Session, node: Any) -> None:
    """Finalize every node that is not `node` or an ancestor of it."""
    session._setupstate.teardown_exact(node)


def skip_of_the_test(reason: str) -> BaseException:
    """Return a skip that is reported at the test's own line, as a marker's is."""
    return pytest.skip.Exception(reason, _use_item_location=True)


# xfail.


def xfail_mark(item: pytest.Item) -> XfailMark | None:
    """Return the xfail marker that pytest found to apply to this run of the test."""
    return _as_mark(item.stash.get(xfailed_key, None))


def pending_xfail_mark(item: pytest.Item) -> XfailMark | None:
    """Return the xfail marker that pytest will find, when it looks again before the test's body."""
    with suppress(Exception, pytest.fail.Exception):  # Pytest will report a bad condition then.
        return _as_mark(evaluate_xfail_marks(item))
    return None


def _as_mark(found: Xfail | None) -> XfailMark | None:
    if found is None:
        return None
    raises = found.raises or BaseException
    covers = [
        isinstance(raises, type | tuple) and issubclass(kind, raises)
        for kind in (pytest.fail.Exception, AssertionError)
    ]
    return XfailMark(found.reason, found.strict, found.raises is not None, *covers)


def set_xfail_mark(item: pytest.Item, mark: XfailMark | None) -> None:
    """Decide what pytest's own xfail logic will make of the next report."""
    item.stash[xfailed_key] = Xfail(mark.reason, True, mark.strict, None) if mark else None


# Reports.


def serialize_longrepr(report: pytest.TestReport) -> str | dict[str, Any]:
    """Return a report's failure as plain text, or in the form that xdist sends."""
    longrepr = pytest.TestReport._to_json(report)["longrepr"]
    return longrepr if isinstance(longrepr, dict) else str(longrepr or "")


def gist(report: pytest.TestReport) -> str:
    """Return the message by which pytest's short summary names a failure."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext


def join_longreprs(
    parts: Sequence[str | dict[str, Any]], path: str, line: int, message: str
) -> Any:
    """Join texts and serialized tracebacks into one failure that xdist and junit understand."""
    chain: list[Any] = []
    for part in parts:
        if isinstance(part, str):
            chain.append((ReprTracebackNative([part]), None, None))
        else:
            longrepr = _revive_longrepr(part)
            chain.extend(getattr(longrepr, "chain", [(longrepr.reprtraceback, None, None)]))
    chain[-1] = (chain[-1][0], ReprFileLocation(path, line, message), None)
    return ExceptionChainRepr(chain)


def _revive_longrepr(data: dict[str, Any]) -> Any:
    from copy import deepcopy

    from _pytest.reports import _report_kwargs_from_json

    return _report_kwargs_from_json({"longrepr": deepcopy(data)})["longrepr"]


def add_to_failure(report: pytest.TestReport, title: str, text: str) -> None:
    """Add a section to the failure's own text, which junit keeps and --show-capture shows."""
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]


def record_warning(item: pytest.Item, warning: WarningMessage) -> None:
    """Add a warning to the summary, past the filters that could make it raise inside a hook."""
    where = {"when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs={"warning_message": warning, **where})


def subtest_context(report: pytest.TestReport) -> dict[str, Any] | None:
    """Return the message and the arguments of a subtest's report; None for any other.

    Before pytest 9, subtests come from the pytest-subtests plugin, whose values are no reprs.
    """
    kind: Any = type(report)
    if not any(base.__name__ in ("SubtestReport", "SubTestReport") for base in kind.__mro__):
        return None
    context: Any = vars(report)["context"]
    show = str if hasattr(pytest, "SubtestReport") else repr
    return {"msg": context.msg, "kwargs": {k: show(value) for k, value in context.kwargs.items()}}


def as_subtest(report: pytest.TestReport, context: dict[str, Any]) -> pytest.TestReport:
    """Turn a report into that of the subtest with this context."""
    if not hasattr(pytest, "SubtestReport"):
        plugin: Any = importlib.import_module("pytest_subtests.plugin")
        older: pytest.TestReport = plugin.SubTestReport._from_test_report(report)
        values = {name: _literal(text) for name, text in context["kwargs"].items()}
        vars(older)["context"] = plugin.SubTestContext(context["msg"], values)
        return older
    from _pytest.subtests import SubtestContext

    revived = SubtestContext(msg=context["msg"], kwargs={})
    # The values are reprs already, and the constructor would quote them again.
    object.__setattr__(revived, "kwargs", context["kwargs"])
    return pytest.SubtestReport._new(report, revived, None, None)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


# A rank's copy of pytest.


class HooksOnly:
    """Base of a plugin that every new rank registers, and that should register quickly.

    pluggy and pytest's `parsefactories` examine each name that `dir` lists.
    """

    def __dir__(self) -> list[str]:
        return [name for name in vars(type(self)) if name.startswith("pytest_")]


def silence_hooks(config: pytest.Config, names: Iterable[str]) -> None:
    """Remove every implementation of these hooks, and leave their plugins otherwise working."""
    for name in names:
        hook = getattr(config.hook, name)
        for plugin in {id(impl.plugin): impl.plugin for impl in hook.get_hookimpls()}.values():
            hook._remove_plugin(plugin)


def hand_over_capture(config: pytest.Config, out: TextIO, err: TextIO) -> None:
    """Stop capturing, and send whoever still holds a capture file to `out` and `err`.

    Log handlers made at import hold those files, so closing them would break logging.
    """
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is None or manager._global_capturing is None:
        return
    old = manager._global_capturing
    for capture, target in ((old.out, out), (old.err, err)):
        if capture is not None and hasattr(capture, "targetfd"):
            os.dup2(target.fileno(), capture.tmpfile.fileno(), inheritable=False)
        elif capture is not None:
            capture.tmpfile.write = target.write
    manager._abandoned = old
    manager._global_capturing = MultiCapture(None, None, None)
    if old.in_ is not None:
        sys.stdin = getattr(old.in_, "syscapture", old.in_).tmpfile


def redirect_terminal(config: pytest.Config, file: TextIO) -> TextIO | None:
    """Make pytest's terminal reporter write to `file`, and return where it wrote before."""
    reporter: Any = config.pluginmanager.getplugin("terminalreporter")
    if reporter is None:
        return None
    before: TextIO = reporter._tw._file
    reporter._tw._file = file
    return before


def basetemp(config: pytest.Config) -> Path | None:
    """Return pytest's base temporary folder; None if the tmpdir plugin is off."""
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    try:
        folder = factory.getbasetemp() if factory else None
    except OSError as error:
        raise pytest.UsageError(
            f"ddp: pytest's temporary folder cannot be used ({error}); pass --basetemp with a "
            "folder that you may write to, in one that exists"
        ) from None
    return folder


def set_basetemp(config: pytest.Config, path: Path | None) -> None:
    """Give this process a base of its own, made on first use. None is for pytest's default."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is not None:
        factory._basetemp, factory._given_basetemp = None, path


@contextmanager
def basetemp_at(config: pytest.Config, folder: Path) -> Iterator[None]:
    """Make new temporary folders below this one, which exists, during the block."""
    factory = getattr(config, "_tmp_path_factory", None)
    with patch.object(factory, "_basetemp", folder) if factory else nullcontext():
        yield


def release_basetemp(config: pytest.Config) -> None:
    """Unlock the base folder, as the end of a session does, so that a later run can remove it."""
    config._tmp_path_factory._exit_stack.close()  # type: ignore[attr-defined]


def replace_phases(item: pytest.Item, setup: Callable[[], None], call: Callable[[], None]) -> None:
    """Make `item` run these in place of its fixtures and its body."""
    vars(item).update(setup=setup, runtest=call, teardown=lambda: None)
    if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
        # Hypothesis's plugin would set the test's fixtures up, in this process, to check them.
        _ = item.location
        vars(item)["ddp_original"] = item.obj  # type: ignore[attr-defined]
        item._obj = call  # type: ignore[attr-defined]


def hide_marks(item: pytest.Item, names: Sequence[str]) -> None:
    """Keep pytest from acting on these marks in this process, until `restore_phases`."""

    def iter_markers(name: str | None = None) -> Iterable[pytest.Mark]:
        return iter(()) if name in names else type(item).iter_markers(item, name)

    vars(item)["iter_markers"] = iter_markers


def run_plain_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    """Run a test as pytest does when no plugin takes it over."""
    return runner.pytest_runtest_protocol(item, nextitem)


def raise_late_errors(config: pytest.Config) -> None:
    """Collect garbage, then warn of unraisable errors and those in threads, as filters say."""
    if not hasattr(unraisableexception, "collect_unraisable"):
        return  # Before 8.4, pytest reports only those that come during a test's phases.
    with catch_warnings_for_item(config=config, ihook=config.hook, when="runtest", item=None):
        gc.collect()
        if config.pluginmanager.has_plugin("unraisableexception"):
            unraisableexception.collect_unraisable(config)
        if config.pluginmanager.has_plugin("threadexception"):
            threadexception.collect_thread_exception(config)


def options_by_destination(parser: pytest.Parser) -> list[tuple[str, list[str]]]:
    """Return the name in `config.option`, and the spellings, of each option that is declared."""
    groups = dict.fromkeys([*parser._groups, parser._anonymous])
    return [(option.dest, list(option.names())) for group in groups for option in group.options]


def restore_phases(item: pytest.Item) -> None:
    """Undo `replace_phases`, so that the item, which pytest keeps, holds nothing of its run."""
    for name in ("setup", "runtest", "teardown", "iter_markers"):
        vars(item).pop(name, None)
    if "ddp_original" in vars(item):
        item._obj = vars(item).pop("ddp_original")  # type: ignore[attr-defined]


def original_function(item: pytest.Item) -> object:
    """Return the `@given` function that `replace_phases` took away, if any."""
    return vars(item).get("ddp_original")


def ini_value(config: pytest.Config, name: str) -> tuple[object, bool]:
    """Return a key's raw value or None, and whether the file gave it, and not `-o`.

    `getini` refuses, or warns of, a TOML value of another type than the key was declared with.
    """
    if hasattr(config, "_inicfg"):
        found = config._inicfg.get(name)
        return (found.value, found.origin == "file") if found else (None, False)
    before_pytest_9: Any = config
    if (override := before_pytest_9._get_override_ini_value(name)) is not None:
        return override, False
    return before_pytest_9.inicfg.get(name), name in before_pytest_9.inicfg


def monkeypatched_variables(item: pytest.Item) -> set[str]:
    """Return those that the test's `monkeypatch` has set, even to the value that they had."""
    fixture = (getattr(item, "funcargs", None) or {}).get("monkeypatch")
    return {name for mapping, name, _ in getattr(fixture, "_setitem", ()) if mapping is os.environ}
