"""Private parts of the wandb client. Nothing here imports wandb if the process has not."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import psutil

_PATIENCE = 10.0


def kill_service() -> bool:
    """Returns False if this process has started none."""
    if manager := _own_manager():
        return _kill(manager._service._internal_proc)
    return _kill(_service_process(_own_singleton()))


def reset_client() -> None:
    """Leave wandb as if just imported. It reads the environment once, and keeps a service."""
    setup: Any = sys.modules.get("wandb.sdk.wandb_setup")
    if setup is None:
        return
    if manager := _own_manager():
        _drop_manager(setup, manager)
    wandb: Any = sys.modules["wandb"]
    singleton = _own_singleton()
    if singleton is None:
        setup._singleton = None  # If there is one, it is the parent process's.
    process = _service_process(singleton)
    # Neither finish nor teardown has a deadline, but both return once the service is dead.
    timer = threading.Timer(_PATIENCE, _kill, [process])
    timer.start()
    try:
        for run in list(getattr(singleton, "_active_runs", ())):
            _abandon(run)
        with contextlib.suppress(Exception, SystemExit):
            wandb.teardown()
    finally:
        timer.cancel()
        _kill(process)
    if singleton is not None:
        with contextlib.suppress(Exception):
            singleton._asyncer.join()
    sys.modules["wandb.sdk.lib.module"].unset_globals()


@contextlib.contextmanager
def without_error_reporting() -> Iterator[None]:
    """The client reads WANDB_ERROR_REPORTING once, which may have been before the test."""
    with contextlib.ExitStack() as stack:
        if sentry := vars(sys.modules.get("wandb", sys)).get("_sentry"):
            stack.enter_context(patch.object(sentry, "_disabled", True))
        if telemetry := sys.modules.get("wandb.analytics.opentelemetry.opentelemetry_proxy"):
            for name in ("_singleton_telemetry_proxy", "_singleton_telemetry_recorder"):
                stack.enter_context(patch.object(telemetry, name, None, create=True))
        yield


def _abandon(run: Any) -> None:
    try:
        run.finish()
    except (Exception, SystemExit):
        # Its service is dead, and finish has left the console wrapped and threads polling.
        for clean_up in ("_console_stop", "_restore"):
            with contextlib.suppress(Exception):
                getattr(run, clean_up)()
        with contextlib.suppress(Exception):
            run._run_status_checker.stop()


def _own_singleton() -> Any:
    singleton = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return singleton if singleton is not None and singleton._pid == os.getpid() else None


def _own_manager() -> Any:
    """What holds the service in release 0.15, which a regression case runs on."""
    holder = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_WandbSetup", None)
    instance = getattr(holder, "_instance", None)
    return instance._manager if instance is not None and instance._pid == os.getpid() else None


def _drop_manager(setup: Any, manager: Any) -> None:
    """Without its teardown, which ends the process if the service has been killed."""
    if manager._atexit_lambda:
        atexit.unregister(manager._atexit_lambda)
    _kill(manager._service._internal_proc)
    os.environ.pop("WANDB_SERVICE", None)
    setup._WandbSetup._instance = None


def _service_process(singleton: Any) -> "subprocess.Popen[bytes] | None":
    service = getattr(getattr(singleton, "_connection", None), "_proc", None)
    return getattr(service, "_process", None)


def _kill(process: "subprocess.Popen[bytes] | None") -> bool:
    if process is None or process.poll() is not None:
        return False
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait(_PATIENCE)
    return True
