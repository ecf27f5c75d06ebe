"""`WandbServer`, the value of the `wandb_server` fixture, and the records that it returns.

It holds only a URL and does its work over HTTP, so it can be pickled and used in any process.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pytest_ddp._common.text import table
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import wandb as compat
from pytest_ddp._config import values
from pytest_ddp.trace.finding import Finding, raise_unless_accepted

_ROUTES = ("graphql", "file_stream", "upload")
_REQUEST_TIMEOUT = 120.0
_MOST_RUNS_SHOWN = 16
_POLL_INTERVAL = 0.05
_LOG_FROM_ONE_RANK = "call wandb.init on global rank 0 only"
_SHARE = 'give every writer settings=wandb.Settings(mode="shared", x_primary=rank == 0)'

T = TypeVar("T")


@dataclass(frozen=True)
class WandbArtifact:
    """One committed version of an artifact."""

    name: str
    type: str
    version: str
    aliases: list[str]
    metadata: dict[str, Any] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class WandbRun:
    """A run as the server had it when `wandb_server.runs` was read."""

    id: str
    name: str
    project: str
    group: str | None
    #: The rank that created the run; None if it was created outside the ranks.
    rank: int | None
    #: None until the run finishes. It stays None if the client died or gave up.
    exit_code: int | None
    entity: str = field(repr=False)
    job_type: str | None = field(repr=False)
    tags: list[str] = field(repr=False)
    #: Every rank that opened the run. There can be several in shared mode, or after a resume.
    ranks: list[int | None] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    #: The x-axis that `define_metric` gave each metric or pattern.
    step_metrics: dict[str, str] = field(repr=False)
    console: list[str] = field(repr=False)
    #: Each alert has the keys "title", "text" and "level".
    alerts: list[dict[str, str]] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    artifacts: list[WandbArtifact] = field(repr=False)
    used_artifacts: list[WandbArtifact] = field(repr=False)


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
        return [_read_run(self.url, fields) for fields in send_command(self.url, "GET", "runs")]

    @property
    def lost_requests(self) -> list[str]:
        """The data that a client sent and the server does not have.

        Either a fault turned it away and the client has not sent it again, or another writer of
        the same run overwrote it outside shared mode.
        """
        return list(send_command(self.url, "GET", "problems")["lost"])

    @property
    def unanswered(self) -> list[str]:
        """The requests, fields and arguments that the server refused, or does not honour."""
        return list(send_command(self.url, "GET", "problems")["unanswered"])

    def assert_single_run(self) -> WandbRun:
        """Return the only run, or fail with a table of which rank made which run.

        It also fails if several writers of a run have overwritten each other's data.
        """
        __tracebackhide__ = True
        if not (runs := self.runs):
            raise AssertionError("expected one W&B run, found 0")
        raise_unless_accepted(findings_on_runs(self.url, runs))
        return runs[0]

    def wait_for(self, condition: Callable[[], T], timeout: float = 30) -> T:
        """Call `condition` until it returns something true, and return that.

        An IndexError or a KeyError counts as "not yet". After `timeout` seconds, it raises
        AssertionError.
        """
        __tracebackhide__ = True
        deadline = time.monotonic() + values.seconds("timeout", timeout)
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
        self._add_fault(route, times, rank, operation, delay=values.seconds("seconds", seconds))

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
        send_command(self.url, "POST", "reset")

    def _add_fault(
        self, route: str, times: int | None, rank: int | None, operation: str | None, **effect: Any
    ) -> None:
        """Check a fault's arguments, and send it. `effect` is the rest of an `InjectedFault`."""
        values.one_of("route", route, _ROUTES)
        if times is not None and (not isinstance(times, int) or times < 1):
            raise ValueError(f"times must be at least 1, or None for always, got {times!r}")
        if rank is not None and (not isinstance(rank, int) or rank < 0):
            raise ValueError(f"rank must be at least 0, or None for all ranks, got {rank!r}")
        if operation is not None and route != "graphql":
            raise ValueError(f"operation={operation!r} needs the route 'graphql', got {route!r}")
        fault = {"route": route, "times": times, "rank": rank, "operation": operation, **effect}
        send_command(self.url, "POST", "faults", fault)


def findings_on_runs(url: str, runs: list[WandbRun]) -> Iterator[Finding]:
    """Yield what is wrong with the runs of a job that is meant to have one."""
    shown = runs_table(runs)
    if len(runs) > 1:
        problem = f"expected one W&B run, found {len(runs)}"
        remedy = f"{_LOG_FROM_ONE_RANK}, or give the ranks' runs one group"
        yield Finding("several-wandb-runs", problem, details=shown, remedy=remedy)
    if losses := send_command(url, "GET", "problems")["overwritten"]:
        problem = "the writers of one W&B run overwrote each other's data"
        details, remedy = "\n".join([*losses, shown]), f"{_LOG_FROM_ONE_RANK}, or {_SHARE}"
        yield Finding("wandb-overwritten", problem, details=details, remedy=remedy)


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


class _Files(Mapping[str, bytes]):
    """Maps file names to their contents, which are downloaded each time they are asked for."""

    def __init__(self, url: str, digests: dict[str, str]) -> None:
        self._url, self._digests = url, digests

    def __getitem__(self, name: str) -> bytes:
        return _fetch(self._url, "GET", f"/blobs/{self._digests[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self._digests

    def __iter__(self) -> Iterator[str]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)

    def __repr__(self) -> str:
        return f"<files {list(self._digests)}>"


def _read_run(url: str, fields: dict[str, Any]) -> WandbRun:
    """Build a `WandbRun` from the server's description of it."""

    def with_files(owner: dict[str, Any]) -> dict[str, Any]:
        return owner | {"files": _Files(url, owner["files"])}

    fields["history"] = [json.loads(line) for line in fields["history"]]
    for name in ("artifacts", "used_artifacts"):
        fields[name] = [WandbArtifact(**with_files(artifact)) for artifact in fields[name]]
    return WandbRun(**with_files(fields))


def runs_table(runs: list[WandbRun]) -> str:
    """Format the first runs as a table, for a failure message or a report."""
    if not runs:
        return "no run was created"
    rows = []
    for run in runs[:_MOST_RUNS_SHOWN]:
        ranks = ", ".join("-" if rank is None else str(rank) for rank in run.ranks)
        exit_code = "unfinished" if run.exit_code is None else str(run.exit_code)
        logged = str(len(run.history))
        rows.append((ranks, run.id, run.name, run.project, run.group or "-", logged, exit_code))
    text = table(("rank", "run", "name", "project", "group", "rows", "exit code"), rows)
    return text if len(rows) == len(runs) else f"{text}\n... and {len(runs) - len(rows)} more"
