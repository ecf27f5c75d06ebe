"""Making an audit from the command line, as the one test of a pytest session that shows nothing.

So the command and `checks.audit` run the same code. The session reads none of the user's pytest
settings, conftests or plugins, and leaves no cache.
"""

import argparse
import os
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp import _roles
from pytest_ddp._cli.launchers import Launch, WrongCall
from pytest_ddp._common.arguments import require_tolerance
from pytest_ddp._config import values
from pytest_ddp._config.settings import Options, Settings, override
from pytest_ddp._pytest import placeholders, sandboxes
from pytest_ddp._pytest.commands import Job, named_script
from pytest_ddp.checks.auditing.auditor import AuditOptions, Listener
from pytest_ddp.checks.auditing.main import chosen_checks, run_audit
from pytest_ddp.checks.auditing.report import AuditReport
from pytest_ddp.strategies.launch_variables import balanced_placement
from pytest_ddp.strategies.launchers import RankEnvironment

_LEFT_OUT = ("terminal", "cacheprovider", "logging", "faulthandler", "warnings")


@dataclass(frozen=True)
class Request:
    """An audit that a command line asks for."""

    job: Job
    #: The settings, as the `ddp` marker takes them.
    marker: dict[str, Any]
    options: AuditOptions

    @classmethod
    def of(cls, given: argparse.Namespace, launch: Launch) -> "Request":
        """Raise `WrongCall` for all that can be known to be wrong before the job runs."""
        try:
            job, marker = _job(given, launch), _marker_arguments(given, launch)
            settings = override(Settings(), marker, Options.max_world_size)
            script = named_script("it", job)
            placeholders.throughout(
                script, lambda text: placeholders.with_world_size(text, settings.world_size)
            )
            require_tolerance("--rtol", given.rtol)
            order = values.order("--order", given.order) if given.order else None
            checks = chosen_checks(given.only, given.skip)
        except (ValueError, TypeError, FileNotFoundError, values.SettingError) as error:
            raise WrongCall(str(error)) from None
        if job.own_ranks and len(settings.layout.ranks_per_node) > 1:
            raise WrongCall(
                "a script that starts its own ranks runs on one node; leave out --nodes and "
                "--no-shared-disk, or put torchrun before it"
            )
        named = bool(given.only)
        return cls(
            job, marker, AuditOptions(checks, named, given.strict, given.rtol, given.ignore, order)
        )


def _job(given: argparse.Namespace, launch: Launch) -> Job:
    for text in (text for text in given.env if "=" not in text[1:]):
        raise ValueError(f"--env takes NAME=VALUE, got {text!r}")
    return Job(
        launch.argv,
        cwd=given.cwd,
        environ=launch.environ | dict(text.split("=", 1) for text in given.env) or None,
        steps=given.steps,
        checkpoint=given.checkpoint,
        resume=[word for text in given.resume for word in shlex.split(text)] or None,
        own_ranks=given.own_ranks or launch.own_ranks,
    )


def _marker_arguments(given: argparse.Namespace, launch: Launch) -> dict[str, Any]:
    if given.world_size is not None and given.world_size < 2:
        raise ValueError(f"--world-size must be at least 2, got {given.world_size}")
    size = given.world_size or max(2, launch.size, given.nodes or 0)
    nodes = given.nodes if given.nodes is not None else min(launch.nodes, size) or 1
    found = {"world_size": size, "nodes": None if nodes == 1 else nodes}
    plain = "device", "timeout", "explore_limit", "budget", "parallel_runs"
    found |= {name: getattr(given, name) for name in plain}
    found |= {name: getattr(given, name) or None for name in ("local_parameters", "allow_network")}
    found["accept"] = ",".join(given.accept).replace(",", " ").split() or None
    found["shared_disk"] = False if given.no_shared_disk else None
    if launch.by_srun:
        nodes = max(nodes, 2 if given.no_shared_disk else 1)
        found["env"] = RankEnvironment("srun", balanced_placement(size, nodes))
    return {name: value for name, value in found.items() if value is not None}


def audit(request: Request, listener: Listener, *, wants_timeline: bool) -> AuditReport:
    """Make the audit, and remove all that it has written."""
    reports: list[AuditReport] = []

    def make(session: pytest.Session) -> None:
        driver = _roles.controller(session).driver
        settings = driver.settings(request.marker)
        reports.append(run_audit(driver, settings, request.job, request.options, listener))

    folder = Path(tempfile.mkdtemp(prefix="pytest-ddp-"))
    arguments = ["-c", os.devnull, "--rootdir=.", "--noconftest", "--assert=plain", "--capture=no"]
    arguments += ["-ppytest_ddp.plugin", *(f"-pno:{name}" for name in _LEFT_OUT)]
    arguments += ["--ddp-launcher=none", f"--basetemp={folder}/runs"]
    arguments += [f"--ddp-timeline={folder}/timelines"] * wants_timeline
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
                patch.delenv(name, raising=False)
            pytest.main(arguments, [plugin := _OneTest(make)])
    finally:
        sandboxes.remove_folder(folder)
    if isinstance(plugin.error, pytest.skip.Exception | pytest.fail.Exception | pytest.UsageError):
        raise WrongCall(str(plugin.error))  # As for a want of GPUs, or of room on the disk.
    if plugin.error or not reports:
        raise plugin.error or RuntimeError("pytest has not run the audit")
    return reports[0]


class _OneTest:
    """The pytest plugin that collects the audit, and keeps any error that ends the session."""

    def __init__(self, make: Callable[[pytest.Session], None]) -> None:
        self._make = make
        self.error: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        item = _Audit.from_parent(session, name="audit", nodeid="audit")
        item.make, session.items, session.testscollected = self._make, [item], 1
        _roles.controller(session)
        return True

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self.error = self.error or (call.excinfo and call.excinfo.value)

    def pytest_keyboard_interrupt(self) -> None:
        self.error = KeyboardInterrupt()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self.error = self.error or excinfo.value
        return True


class _Audit(pytest.Item):
    """The session's one test."""

    make: Callable[[pytest.Session], None]

    def runtest(self) -> None:
        with pytest.MonkeyPatch.context() as patch:  # The job is not to take itself for a test.
            for name in ("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
                patch.delenv(name, raising=False)
            self.make(self.session)
