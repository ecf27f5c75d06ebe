"""This module holds every use of the wandb client's private parts.

Nothing here imports wandb if the process has not. The "service" is the process that the client
starts, and through which it sends its data.
"""

import atexit
import contextlib
import functools
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from pytest_ddp._common.process_trees import kill_tree
from pytest_ddp._common.unpatched import os

#: How many seconds a wandb service gets to finish its runs, and then to die once it is killed.
_SERVICE_TIMEOUT = 10.0


def after_each_settings_update(adapt: Callable[[Any], None]) -> None:
    """Call `adapt` with the client's settings, whenever they have taken in variables or arguments.

    `wandb.init` and `wandb.login` go by those. Releases before 0.19 are left as they are.
    """
    settings = getattr(sys.modules["wandb"], "Settings", None)

    def followed(update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def update_and_adapt(self: Any, *args: Any, **kwargs: Any) -> None:
            update(self, *args, **kwargs)
            adapt(self)

        return update_and_adapt

    for name in ("update_from_env_vars", "update_from_settings"):
        if hasattr(settings, name):
            setattr(settings, name, followed(getattr(settings, name)))


@contextlib.contextmanager
def before_each_row(notify: Callable[[Any, Any, Any, Any], None]) -> Iterator[None]:
    """Within the block, tell of each call of a run's `log`: the run, the row, step and commit."""
    run_class = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", None)
    if run_class is None:  # The job has a module of its own by the name of wandb.
        yield
        return
    log = run_class.log

    @functools.wraps(log)
    def tell_and_log(run: Any, data: Any, step: Any = None, commit: Any = None, **rest: Any) -> Any:
        __tracebackhide__ = True
        notify(run, data, step, commit)
        return log(run, data, step, commit, **rest)

    with patch.object(run_class, "log", tell_and_log):
        yield


def has_open_run() -> bool:
    """Say whether this process has started a run that logs somewhere, and not finished it."""
    runs = getattr(_own_singleton(), "_active_runs", ())
    return any(run.settings.mode != "disabled" for run in runs)


def kill_service() -> bool:
    """Kill this process's wandb service, and wait for it. Return False if none was running."""
    if manager := _own_legacy_manager():
        return _kill(manager._service._internal_proc)
    return _kill(_service_process(_own_singleton()))


def reset_client() -> None:
    """Finish this process's runs, end its service, and leave wandb as if just imported.

    wandb reads the environment once and keeps its service for later runs, so without a reset the
    next test would talk to the previous test's server.
    """
    setup: Any = sys.modules.get("wandb.sdk.wandb_setup")
    if setup is None:
        return
    if manager := _own_legacy_manager():
        _drop_legacy_manager(setup, manager)
    wandb: Any = sys.modules["wandb"]
    singleton = _own_singleton()
    if singleton is None:
        setup._singleton = None  # If there is one, it is the parent process's.
    process = _service_process(singleton)
    # `Run.finish` and `wandb.teardown` have no deadline, but return once the service is dead.
    timer = threading.Timer(_SERVICE_TIMEOUT, _kill, [process])
    timer.start()
    try:
        for run in list(getattr(singleton, "_active_runs", ())):
            _finish_or_clean_up(run)
        with contextlib.suppress(Exception, SystemExit):
            wandb.teardown()
    finally:
        timer.cancel()
        _kill(process)
    if singleton is not None:
        # `wandb.teardown` leaves the client's asyncio thread running if it raises first.
        with contextlib.suppress(Exception):
            singleton._asyncer.join()
    sys.modules["wandb.sdk.lib.module"].unset_globals()


@contextlib.contextmanager
def without_error_reporting() -> Iterator[None]:
    """Turn off the client's error reporting and telemetry during the block.

    Setting WANDB_ERROR_REPORTING is not enough: the client reads it once, which may have been
    before the test. So `wandb._sentry` is disabled where a release has it, and the telemetry
    singletons are set aside, to be made again under the current variables.
    """
    wandb = sys.modules.get("wandb")
    with contextlib.ExitStack() as stack:
        if wandb is not None and (sentry := vars(wandb).get("_sentry")):
            stack.enter_context(patch.object(sentry, "_disabled", True))
        if telemetry := sys.modules.get("wandb.analytics.opentelemetry.opentelemetry_proxy"):
            for name in ("_singleton_telemetry_proxy", "_singleton_telemetry_recorder"):
                stack.enter_context(patch.object(telemetry, name, None, create=True))
        yield


def _finish_or_clean_up(run: Any) -> None:
    """Finish a run. If that fails, undo what the run has changed in this process."""
    try:
        run.finish()
    except (Exception, SystemExit):
        # With its service dead, `Run.finish` leaves the console wrapped and threads polling.
        for clean_up in ("_console_stop", "_restore"):
            with contextlib.suppress(Exception):
                getattr(run, clean_up)()
        with contextlib.suppress(Exception):
            run._run_status_checker.stop()


def _own_singleton() -> Any:
    """Return `wandb_setup._singleton`, or None if it is absent or was inherited in a fork."""
    singleton = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return singleton if singleton is not None and singleton._pid == os.getpid() else None


def _own_legacy_manager() -> Any:
    """Return the object that holds this process's service in wandb 0.15, or None.

    That release is older than those supported, but a regression case runs on it.
    """
    holder = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_WandbSetup", None)
    instance = getattr(holder, "_instance", None)
    return instance._manager if instance is not None and instance._pid == os.getpid() else None


def _drop_legacy_manager(setup: Any, manager: Any) -> None:
    """Kill the service of wandb 0.15, and make the client forget it.

    The manager's own teardown ends the process if the service has been killed, so it is neither
    called nor left registered with `atexit`.
    """
    if manager._atexit_lambda:
        atexit.unregister(manager._atexit_lambda)
    _kill(manager._service._internal_proc)
    os.environ.pop("WANDB_SERVICE", None)
    setup._WandbSetup._instance = None


def _service_process(singleton: Any) -> "subprocess.Popen[bytes] | None":
    """Return the service that `singleton` has started, or None."""
    service = getattr(getattr(singleton, "_connection", None), "_proc", None)
    return getattr(service, "_process", None)


def _kill(process: "subprocess.Popen[bytes] | None") -> bool:
    """Kill a service and its descendants, and wait for it. Return False if it was not running."""
    if process is None or process.poll() is not None:
        return False
    kill_tree(process.pid)
    process.wait(_SERVICE_TIMEOUT)
    return True
