"""This module defines `WandbServer`, the value of the `wandb_server` fixture.

It holds only a URL and does its work over HTTP, so it can be pickled and used in any process.
"""

import json
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import wandb as compat
from pytest_ddp._config import settings
from pytest_ddp._wandb.records import WandbRun, read_run, runs_table
from pytest_ddp._wandb.server.faults import ROUTES

_REQUEST_TIMEOUT = 120.0
_POLL_INTERVAL = 0.05

T = TypeVar("T")


class WandbServer:
    """Reads from this test's mock W&B server, and injects faults into it.

    The test and all of its ranks share one server. A fault applies to a `route`, which is
    "graphql", "file_stream" or "upload". It hits the next `times` requests, or all of them if
    `times` is None. `rank` limits it to one rank, and `operation` to one GraphQL operation.
    """

    def __init__(self, url: str) -> None:
        self.url = url

    def __repr__(self) -> str:
        return "<wandb_server>"

    @property
    def runs(self) -> list[WandbRun]:
        """A snapshot of every run, in order of creation.

        A run is complete once its `finish()` has returned. To read a live run, use `wait_for`.
        """
        return [read_run(data, self._download) for data in self._send("GET", "runs")]

    @property
    def lost_requests(self) -> list[str]:
        """The data that a client sent and the server does not have.

        Either a fault turned it away and the client has not sent it again, or another writer of
        the same run overwrote it outside shared mode.
        """
        return list(self._send("GET", "problems")["lost"])

    @property
    def unanswered(self) -> list[str]:
        """The requests, fields and arguments that the server refused, or does not honour."""
        return list(self._send("GET", "problems")["unanswered"])

    def assert_single_run(self) -> WandbRun:
        """Return the only run, or fail with a table of which rank made which run.

        It also fails if several writers of that run have overwritten each other's data.
        """
        __tracebackhide__ = True
        runs = self.runs
        if len(runs) == 1:
            self._assert_nothing_overwritten(runs)
            return runs[0]
        remedy = "call wandb.init on global rank 0 only, or give the ranks' runs one group"
        details = f"\n{runs_table(runs)}\nRemedy: {remedy}." if runs else ""
        raise AssertionError(f"expected one W&B run, found {len(runs)}{details}")

    def wait_for(self, condition: Callable[[], T], timeout: float = 30) -> T:
        """Call `condition` until it returns something true, and return that.

        An IndexError or a KeyError counts as "not yet". After `timeout` seconds, it raises
        AssertionError.
        """
        __tracebackhide__ = True
        deadline = time.monotonic() + settings.seconds("timeout", timeout)
        while True:
            try:
                if value := condition():
                    return value
                last_result = f"returned {value!r}"
            except LookupError as error:
                last_result = f"raised {error!r}"
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"after {timeout:g} s the condition still {last_result}\n"
                    f"{runs_table(self.runs)}\n"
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
        """Hold back the replies to the next `times` requests for `seconds`."""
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
        """Drop the connection of the next `times` requests.

        With `after`, each request takes effect first, and only its reply is lost.
        """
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
        self._send("POST", "reset")

    def _assert_nothing_overwritten(self, runs: list[WandbRun]) -> None:
        __tracebackhide__ = True
        if losses := self._send("GET", "problems")["overwritten"]:
            problem = "found one W&B run, but its writers overwrote each other's data"
            remedy = (
                "Remedy: call wandb.init on global rank 0 only, or have every writer use shared "
                'mode, with settings=wandb.Settings(mode="shared", x_primary=rank == 0).'
            )
            raise AssertionError("\n".join([problem, *losses, runs_table(runs), remedy]))

    def _add_fault(
        self, route: str, times: int | None, rank: int | None, operation: str | None, **effect: Any
    ) -> None:
        """Check a fault's arguments, and send it. `effect` has the other fields of a `Fault`."""
        settings.one_of("route", route, ROUTES)
        if times is not None and (not isinstance(times, int) or times < 1):
            raise ValueError(f"times must be at least 1, or None for always, got {times!r}")
        if rank is not None and (not isinstance(rank, int) or rank < 0):
            raise ValueError(f"rank must be at least 0, or None for all ranks, got {rank!r}")
        if operation is not None and route != "graphql":
            raise ValueError(f"operation={operation!r} needs the route 'graphql', got {route!r}")
        fault = {"route": route, "times": times, "rank": rank, "operation": operation, **effect}
        self._send("POST", "faults", fault)

    def _send(self, method: str, command: str, data: object = None) -> Any:
        return send_command(self.url, method, command, data)

    def _download(self, digest: str) -> bytes:
        return _fetch(self.url, "GET", f"/blobs/{digest}")


def send_command(url: str, method: str, command: str, data: object = None) -> Any:
    """Send a control command to the server at `url`, and return its decoded answer."""
    body = None if data is None else json.dumps(data).encode()
    return json.loads(_fetch(url, method, f"/control/{command}", body))


def _fetch(url: str, method: str, path: str, body: bytes | None = None) -> bytes:
    """Make one request. `http.client` ignores the proxy variables, so it goes there directly."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=_REQUEST_TIMEOUT)) as connection:
        try:
            connection.request(method, parts.path + path, body)
            response = connection.getresponse()
        except ConnectionError:
            raise RuntimeError(
                "wandb_server has stopped, since it lasts for one test; read runs and their files "
                "before the test that requested the fixture ends"
            ) from None
        content = response.read()
    if response.status != 200:
        raise RuntimeError(
            f"wandb_server answered {method} {path} with {response.status}: {content.decode()}"
        )
    return content
