"""The value of the `wandb_server` fixture. It is a URL, so it works in any process."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pytest_ddp._compat import wandb as compat
from pytest_ddp._config import settings
from pytest_ddp._wandb.records import WandbRun, read_run, runs_table
from pytest_ddp._wandb.server.faults import ROUTES

_TIMEOUT = 120.0
_POLL_INTERVAL = 0.05

T = TypeVar("T")


class WandbServer:
    """This test's mock W&B service, the same from the test and from every rank."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __repr__(self) -> str:
        return "<wandb_server>"

    @property
    def runs(self) -> list[WandbRun]:
        """In order of creation. After `finish()` a run is complete; before, see `wait_for`."""
        return [read_run(data, self._download) for data in self._control("GET", "runs")]

    @property
    def lost_requests(self) -> list[str]:
        """The data that faults turned away and that the client has not sent again."""
        return list(self._control("GET", "problems")["lost"])

    @property
    def unanswered(self) -> list[str]:
        """The requests that the service refused, or has no answer to."""
        return list(self._control("GET", "problems")["unanswered"])

    def assert_single_run(self) -> WandbRun:
        __tracebackhide__ = True
        runs = self.runs
        if len(runs) == 1:
            return runs[0]
        remedy = "call wandb.init on global rank 0 only, or give the ranks' runs one group"
        details = f"\n{runs_table(runs)}\nRemedy: {remedy}." if runs else ""
        raise AssertionError(f"expected one W&B run, found {len(runs)}{details}")

    def wait_for(self, condition: Callable[[], T], timeout: float = 30) -> T:
        """Call `condition` until it returns something true, and return that.

        An IndexError or a KeyError counts as "not yet".
        """
        __tracebackhide__ = True
        deadline = time.monotonic() + settings.seconds("timeout", timeout)
        while True:
            try:
                if value := condition():
                    return value
                last = f"returned {value!r}"
            except LookupError as error:
                last = f"raised {error!r}"
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"after {timeout:g} s the condition still {last}\n{runs_table(self.runs)}\n"
                    "The client holds back a row logged with step= until the next step."
                )
            time.sleep(_POLL_INTERVAL)

    def fail(
        self,
        route: str,
        status: int = 500,
        times: int | None = 1,
        *,
        rank: int | None = None,
        operation: str | None = None,
    ) -> None:
        """Answer the next `times` requests, or all if it is None, with `status`."""
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"status must be a number from 400 to 599, got {status!r}")
        self._add_fault(route, times, rank, operation, status=status)

    def delay(
        self,
        route: str,
        seconds: float = 1,
        times: int | None = 1,
        *,
        rank: int | None = None,
        operation: str | None = None,
    ) -> None:
        """Hold the replies to the next `times` requests back."""
        self._add_fault(route, times, rank, operation, delay=settings.seconds("seconds", seconds))

    def disconnect(
        self,
        route: str,
        times: int | None = 1,
        *,
        rank: int | None = None,
        operation: str | None = None,
        after: bool = False,
    ) -> None:
        """Drop the connection of the next `times` requests; with `after`, once they took effect."""
        self._add_fault(route, times, rank, operation, disconnect=True, after=after)

    def kill_client_service(self) -> None:
        """Kill the wandb service of the calling process, and wait until it is gone."""
        __tracebackhide__ = True
        if not compat.kill_service():
            raise RuntimeError(
                "this process has no wandb service of its own to kill; call it after "
                "wandb.init(), in the process that made the run"
            )

    def reset(self) -> None:
        """Forget all runs and faults."""
        self._control("POST", "reset")

    def _add_fault(
        self, route: str, times: int | None, rank: int | None, operation: str | None, **effect: Any
    ) -> None:
        settings.one_of("route", route, ROUTES)
        if times is not None and (not isinstance(times, int) or times < 1):
            raise ValueError(f"times must be at least 1, or None for always, got {times!r}")
        if rank is not None and (not isinstance(rank, int) or rank < 0):
            raise ValueError(f"rank must be at least 0, or None for anyone, got {rank!r}")
        if operation is not None and route != "graphql":
            raise ValueError(f"operation={operation!r} needs the route 'graphql', got {route!r}")
        fault = {"route": route, "times": times, "rank": rank, "operation": operation, **effect}
        self._control("POST", "faults", fault)

    def _control(self, method: str, command: str, data: object = None) -> Any:
        return control(self.url, method, command, data)

    def _download(self, digest: str) -> bytes:
        return _fetch(self.url, "GET", f"/blobs/{digest}")


def control(url: str, method: str, command: str, data: object = None) -> Any:
    body = None if data is None else json.dumps(data).encode()
    return json.loads(_fetch(url, method, f"/control/{command}", body))


def _fetch(url: str, method: str, path: str, body: bytes | None = None) -> bytes:
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=_TIMEOUT)) as connection:
        try:
            connection.request(method, parts.path + path, body)
            response = connection.getresponse()
        except ConnectionError:
            raise RuntimeError("wandb_server has stopped: it lasts for one test") from None
        content = response.read()
    if response.status != 200:
        raise RuntimeError(f"wandb_server answered {response.status}: {content.decode()}")
    return content
