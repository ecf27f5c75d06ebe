"""The server's logic: it routes requests, applies faults, and records lost and unanswered ones.

These are the paths below the server's root. The optional prefix says which rank is calling.

    [/rank/N]/graphql
    [/rank/N]/files/ENTITY/PROJECT/RUN/file_stream
    [/rank/N]/upload/OWNER/NAME
    [/rank/N]/blobs/DIGEST
    /control/...            for the test's `WandbServer`
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

from pytest_ddp._wandb.server import root
from pytest_ddp._wandb.server.executor import (
    GraphqlOperation,
    RequestRefused,
    UnsupportedQuery,
)
from pytest_ddp._wandb.server.objects import MISSING, Caller, checked_name
from pytest_ddp._wandb.server.runs import CONSOLE, HISTORY, StoredRun, Writer
from pytest_ddp._wandb.server.store import Artifact, Store

_RANK = re.compile(r"/rank/(\d{1,6})(?=/)")
_STREAM = re.compile(r"/files/([^/]*)/([^/]+)/([^/]+)/file_stream")
_UPLOAD = re.compile(r"/upload/([^/]+)/(.*)")
_CONTROL_PREFIX, _BLOBS_PREFIX = "/control/", "/blobs/"
#: What a request with missing or ill-typed parts raises as it is read.
_MALFORMED_REQUEST_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class InjectedFault:
    """A rule that makes some requests fail, wait, or lose their connection."""

    route: str
    #: How many more requests the fault hits; None for all of them.
    times: int | None
    #: If set, only the requests of this rank are hit.
    rank: int | None = None
    #: If set, only the GraphQL operation of this name is hit.
    operation: str | None = None
    status: int | None = None
    delay: float = 0.0
    disconnect: bool = False
    #: With `disconnect`, the request is carried out and only its reply is lost.
    after: bool = False

    def strike(self, route: str, rank: int | None, operation: str) -> bool:
        """Return whether the fault hits this request. If it does, that uses it up once."""
        matches = self.route == route and self.rank in (None, rank)
        if not matches or self.times == 0 or self.operation not in (None, operation):
            return False
        self.times = self.times and self.times - 1
        return True

    @property
    def blocks_request(self) -> bool:
        """Whether a request that this fault hits is kept from taking effect."""
        return self.status is not None or (self.disconnect and not self.after)


@dataclass(frozen=True)
class HttpRequest:
    """An HTTP request, with its body read and decompressed."""

    method: str
    #: The part of the path below the server's root.
    path: str
    body: bytes
    #: The server's root URL as the client knows it. On another machine, that is a relay's URL.
    url: str
    #: The id that the client sends in shared mode. It tells the writers of one run apart.
    client_id: str = ""


@dataclass
class HttpReply:
    """An HTTP response that the transport has yet to send."""

    status: int
    body: bytes
    #: The fault that hit the request. The transport applies its delay and its disconnection.
    fault: InjectedFault | None = None
    #: The transport calls this once it knows that the client is still there to get the reply.
    on_delivery: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class _Action:
    """A client's request that has been parsed, but not yet carried out."""

    route: str
    #: The name of the GraphQL operation, or a description of what the request carries.
    label: str
    perform: Callable[[], object]
    #: False for a GraphQL query, which changes nothing and so cannot lose data.
    carries_data: bool = True


class App:
    """Holds the state of one server, and answers its requests one at a time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reset()

    def handle(self, request: HttpRequest) -> HttpReply:
        """Answer a request. A bad one gets a 4xx reply, and is recorded as unanswered."""
        with self._lock:
            try:
                return self._route(request)
            except RequestRefused as refusal:
                status, reason = refusal.status, str(refusal)
            except _MALFORMED_REQUEST_ERRORS as error:
                status, reason = 400, f"malformed request ({type(error).__name__}: {error})"
        return self.refuse(f"{request.method} {request.path}", status, reason)

    def refuse(self, request_line: str, status: int, reason: str) -> HttpReply:
        """Record a request as unanswered, and return the error reply for it."""
        with self._lock:
            self._unanswered[f"{request_line:.200}: {status}, {reason:.300}"] = None
        return HttpReply(status, _to_json({"errors": [{"message": reason}]}))

    def _reset(self) -> None:
        self._store = Store()
        self._faults: list[InjectedFault] = []
        # This serves as a set that keeps its order.
        self._unanswered: dict[str, None] = {}
        #: A description of each request that a fault turned away, by the request's digest.
        self._lost: dict[bytes, str] = {}
        #: The reply to each request that took effect and then met a fault, by the same digest.
        self._undelivered_replies: dict[bytes, bytes] = {}

    def _route(self, request: HttpRequest) -> HttpReply:
        """Answer control commands and downloads at once; any other request may meet a fault."""
        prefix = _RANK.match(request.path)
        path = request.path[prefix.end() :] if prefix else request.path
        rank = int(prefix[1]) if prefix else None
        caller = Caller(self._store, rank, request.url + (prefix[0] if prefix else ""))
        if path.startswith(_CONTROL_PREFIX):
            command = path.removeprefix(_CONTROL_PREFIX)
            answer = self._run_control_command(request.method, command, request.body)
            return HttpReply(200, _to_json(answer))
        if request.method == "GET" and path.startswith(_BLOBS_PREFIX):
            return self._download(path.removeprefix(_BLOBS_PREFIX))
        return self._carry_out(self._parse_action(caller, request, path), request, rank)

    def _download(self, digest: str) -> HttpReply:
        """Return a file. For one that a run does not have, 404 is the answer and no refusal."""
        if digest == MISSING:
            return HttpReply(404, _to_json({"error": "the run has no such file"}))
        if digest not in self._store.blobs:
            raise RequestRefused(404, "there is no file with this digest")
        return HttpReply(200, self._store.blobs[digest])

    def _parse_action(self, caller: Caller, request: HttpRequest, path: str) -> _Action:
        """Work out what a request asks for, without changing the store."""
        if request.method == "POST" and path == "/graphql":
            operation = GraphqlOperation(json.loads(request.body))
            execute = partial(self._execute_graphql, caller, operation)
            return _Action("graphql", operation.name, execute, operation.is_mutation)
        if request.method == "POST" and (match := _STREAM.fullmatch(path)):
            run = caller.store.get_run(*map(unquote, match.groups()))
            body = json.loads(request.body)
            apply = partial(self._stream, run, Writer(caller.rank, request.client_id), body)
            return _Action("file_stream", _describe_file_stream(run, body), apply)
        if request.method == "PUT" and (match := _UPLOAD.fullmatch(path)):
            owner, name = match[1], checked_name(unquote(match[2]))
            return _Action("upload", name, lambda: caller.store.upload(owner, name, request.body))
        raise RequestRefused(404, "there is no such route in the mock server")

    def _carry_out(self, action: _Action, request: HttpRequest, rank: int | None) -> HttpReply:
        """Perform an action unless a fault blocks it, and keep track of the client's retries.

        A retry repeats its request byte for byte, so a digest identifies it. A blocked request
        counts as lost until a retry gets through. A request that took effect but whose reply was
        lost is not performed twice: its retry gets the stored reply.
        """
        fault = next((f for f in self._faults if f.strike(action.route, rank, action.label)), None)
        if not (fault or self._lost or self._undelivered_replies):
            return HttpReply(200, _to_json(action.perform() or {}))
        digest = hashlib.sha256(request.path.encode() + request.body).digest()
        undelivered = self._undelivered_replies
        if fault and fault.blocks_request:
            if action.carries_data and digest not in undelivered:
                sender = "" if rank is None else f" from rank {rank}"
                self._lost[digest] = f"{action.route}{sender}: {action.label}"
            error = {"error": "the test injected this fault through wandb_server"}
            return HttpReply(fault.status or 500, _to_json(error), fault)
        self._lost.pop(digest, None)
        body = undelivered.pop(digest, None) or _to_json(action.perform() or {})
        if fault and action.carries_data:
            undelivered[digest] = body
        return HttpReply(200, body, fault, lambda: undelivered.pop(digest, None))

    def _stream(self, run: StoredRun, writer: Writer, body: dict[str, Any]) -> None:
        """Apply a file_stream request, and record the parts that the server does not honour."""
        for part in run.apply_file_stream(writer, body):
            self._unanswered[f"file_stream: {part:.200} was ignored"] = None

    def _execute_graphql(self, caller: Caller, operation: GraphqlOperation) -> dict[str, Any]:
        """Run a GraphQL operation, and record the parts that the server does not honour."""
        fields = root.mutations if operation.is_mutation else root.queries
        try:
            data = operation.execute(fields(caller))
        except UnsupportedQuery as error:
            self._unanswered[f"{operation.name}: {error}"] = None
            return {"errors": [{"message": f"pytest-ddp's mock W&B server: {error}"}]}
        for omission in operation.omissions():
            self._unanswered[f"{operation.name}: {omission}"] = None
        return {"data": data}

    def _run_control_command(self, method: str, command: str, body: bytes) -> object:
        """Carry out a command from the test's `WandbServer`, and return its result."""
        runs = self._store.runs.values()
        match method, command:
            case "GET", "runs":
                return [_describe_run(self._store, run) for run in runs]
            case "GET", "problems":
                overwritten = [loss for run in runs for loss in run.describe_losses()]
                return {
                    "lost": [*self._lost.values(), *overwritten],
                    "overwritten": overwritten,
                    "unanswered": list(self._unanswered),
                }
            case "POST", "faults":
                self._faults.append(InjectedFault(**json.loads(body)))
            case "DELETE", "faults":
                self._faults.clear()
            case "POST", "reset":
                self._reset()
            case _:
                raise RequestRefused(404, f"there is no control command {method} {command}")
        return None


def _describe_file_stream(run: StoredRun, body: dict[str, Any]) -> str:
    """Say what a file_stream request carries, for the list of lost requests."""
    rows = len((body.get("files") or {}).get(HISTORY, {}).get("content", ()))
    exit_code = " and the exit code" if "complete" in body else ""
    return f"{rows} history rows{exit_code} of {run.id}"


def _to_json(value: object) -> bytes:
    return json.dumps(value).encode()


def _describe_run(store: Store, run: StoredRun) -> dict[str, Any]:
    """Return the fields of a `WandbRun`, with digests in place of the files' contents."""
    return {
        "id": run.id,
        "name": run.fields["displayName"],
        "entity": run.entity,
        "project": run.project,
        "group": run.fields.get("groupName"),
        "job_type": run.fields.get("jobType"),
        "tags": run.fields.get("tags", []),
        "rank": run.rank,
        "ranks": run.ranks,
        "config": _without_wandb_key(run.config),
        "summary": _without_wandb_key(run.summary),
        "history": run.lines[HISTORY].texts(),
        "step_metrics": run.step_metrics,
        "console": run.lines[CONSOLE].texts(),
        "alerts": run.alerts,
        "files": run.uploaded,
        "artifacts": list(map(_describe_artifact, store.committed_among(run.logged_artifacts))),
        "used_artifacts": list(map(_describe_artifact, store.committed_among(run.used_artifacts))),
        "exit_code": run.exit_code,
    }


def _describe_artifact(artifact: Artifact) -> dict[str, Any]:
    return {
        "name": artifact.collection.name,
        "type": artifact.type,
        "version": f"v{artifact.version}",
        "aliases": artifact.aliases,
        "metadata": json.loads(artifact.fields.get("metadata") or "{}"),
        "files": artifact.files,
    }


def _without_wandb_key(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entry in which the client keeps its own bookkeeping."""
    return {key: value for key, value in values.items() if key != "_wandb"}
