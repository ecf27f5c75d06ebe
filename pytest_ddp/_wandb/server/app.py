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
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

from pytest_ddp._wandb.server import faults, root_fields, snapshot
from pytest_ddp._wandb.server.caller import Caller
from pytest_ddp._wandb.server.errors import RequestRefused, UnsupportedQuery, checked_name
from pytest_ddp._wandb.server.executor import Operation
from pytest_ddp._wandb.server.faults import Fault
from pytest_ddp._wandb.server.file_fields import MISSING
from pytest_ddp._wandb.server.lines import Writer
from pytest_ddp._wandb.server.runs import HISTORY, Run
from pytest_ddp._wandb.server.store import Store

_RANK = re.compile(r"/rank/(\d{1,6})(?=/)")
_STREAM = re.compile(r"/files/([^/]*)/([^/]+)/([^/]+)/file_stream")
_UPLOAD = re.compile(r"/upload/([^/]+)/(.*)")
_CONTROL_PREFIX, _BLOBS_PREFIX = "/control/", "/blobs/"
#: What a request with missing or ill-typed parts raises as it is read.
_MALFORMED_REQUEST_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    IndexError,
    RecursionError,
)


@dataclass(frozen=True)
class Request:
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
class Reply:
    """An HTTP response that the transport has yet to send."""

    status: int
    body: bytes
    #: The fault that hit the request. The transport applies its delay and its disconnection.
    fault: Fault | None = None
    #: The transport calls this once it knows that the client is still there to get the reply.
    on_delivery: Callable[[], object] = field(default=lambda: None)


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

    def handle(self, request: Request) -> Reply:
        """Answer a request. A bad one gets a 4xx reply, and is recorded as unanswered."""
        with self._lock:
            try:
                return self._route(request)
            except RequestRefused as refusal:
                status, reason = refusal.status, str(refusal)
            except _MALFORMED_REQUEST_ERRORS as error:
                status, reason = 400, f"malformed request ({type(error).__name__}: {error})"
        return self.refuse(f"{request.method} {request.path}", status, reason)

    def refuse(self, request_line: str, status: int, reason: str) -> Reply:
        """Record a request as unanswered, and return the error reply for it."""
        with self._lock:
            self._unanswered[f"{request_line:.200}: {status}, {reason:.300}"] = None
        return Reply(status, _to_json({"errors": [{"message": reason}]}))

    def _reset(self) -> None:
        self._store = Store()
        self._faults: list[Fault] = []
        # This serves as a set that keeps its order.
        self._unanswered: dict[str, None] = {}
        #: A description of each request that a fault turned away, by the request's digest.
        self._lost: dict[bytes, str] = {}
        #: The reply to each request that took effect and then met a fault, by the same digest.
        self._undelivered_replies: dict[bytes, bytes] = {}

    def _route(self, request: Request) -> Reply:
        """Answer control commands and downloads at once; any other request may meet a fault."""
        prefix = _RANK.match(request.path)
        path = request.path[prefix.end() :] if prefix else request.path
        rank = int(prefix[1]) if prefix else None
        caller = Caller(self._store, rank, request.url + (prefix[0] if prefix else ""))
        if path.startswith(_CONTROL_PREFIX):
            command = path.removeprefix(_CONTROL_PREFIX)
            answer = self._run_control_command(request.method, command, request.body)
            return Reply(200, _to_json(answer))
        if request.method == "GET" and path.startswith(_BLOBS_PREFIX):
            return self._download(path.removeprefix(_BLOBS_PREFIX))
        return self._carry_out(self._parse_action(caller, request, path), request, rank)

    def _download(self, digest: str) -> Reply:
        """Return a file. For one that a run does not have, 404 is the answer and no refusal."""
        if digest == MISSING:
            return Reply(404, _to_json({"error": "the run has no such file"}))
        if digest not in self._store.blobs:
            raise RequestRefused(404, "there is no file with this digest")
        return Reply(200, self._store.blobs[digest])

    def _parse_action(self, caller: Caller, request: Request, path: str) -> _Action:
        """Work out what a request asks for, without changing the store."""
        if request.method == "POST" and path == "/graphql":
            operation = Operation(json.loads(request.body))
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

    def _carry_out(self, action: _Action, request: Request, rank: int | None) -> Reply:
        """Perform an action unless a fault blocks it, and keep track of the client's retries.

        A retry repeats its request byte for byte, so a digest identifies it. A blocked request
        counts as lost until a retry gets through. A request that took effect but whose reply was
        lost is not performed twice: its retry gets the stored reply.
        """
        fault = faults.take_matching(self._faults, action.route, rank, action.label)
        if not (fault or self._lost or self._undelivered_replies):
            return Reply(200, _to_json(action.perform() or {}))
        digest = hashlib.sha256(request.path.encode() + request.body).digest()
        undelivered = self._undelivered_replies
        if fault and fault.blocks_request:
            if action.carries_data and digest not in undelivered:
                sender = "" if rank is None else f" from rank {rank}"
                self._lost[digest] = f"{action.route}{sender}: {action.label}"
            error = {"error": "the test injected this fault through wandb_server"}
            return Reply(fault.status or 500, _to_json(error), fault)
        self._lost.pop(digest, None)
        body = undelivered.pop(digest, None) or _to_json(action.perform() or {})
        if fault and action.carries_data:
            undelivered[digest] = body
        return Reply(200, body, fault, lambda: undelivered.pop(digest, None))

    def _stream(self, run: Run, writer: Writer, body: dict[str, Any]) -> None:
        """Apply a file_stream request, and record the parts that the server does not honour."""
        for part in run.apply_file_stream(writer, body):
            self._unanswered[f"file_stream: {part:.200} was ignored"] = None

    def _execute_graphql(self, caller: Caller, operation: Operation) -> dict[str, Any]:
        """Run a GraphQL operation, and record the parts that the server does not honour."""
        root = root_fields.mutations if operation.is_mutation else root_fields.queries
        try:
            data = operation.execute(root(caller))
        except UnsupportedQuery as error:
            self._unanswered[f"{operation.name}: {error}"] = None
            return {"errors": [{"message": f"pytest-ddp's mock W&B server: {error}"}]}
        for omission in operation.omissions():
            self._unanswered[f"{operation.name}: {omission}"] = None
        return {"data": data}

    def _run_control_command(self, method: str, command: str, body: bytes) -> object:
        """Carry out a command from the test's `WandbServer`, and return its result."""
        match method, command:
            case "GET", "runs":
                return snapshot.describe_runs(self._store)
            case "GET", "problems":
                overwritten = snapshot.describe_overwritten(self._store)
                return {
                    "lost": [*self._lost.values(), *overwritten],
                    "overwritten": overwritten,
                    "unanswered": list(self._unanswered),
                }
            case "POST", "faults":
                self._faults.append(Fault(**json.loads(body)))
            case "DELETE", "faults":
                self._faults.clear()
            case "POST", "reset":
                self._reset()
            case _:
                raise RequestRefused(404, f"there is no control command {method} {command}")
        return None


def _describe_file_stream(run: Run, body: dict[str, Any]) -> str:
    """Say what a file_stream request carries, for the list of lost requests."""
    rows = len((body.get("files") or {}).get(HISTORY, {}).get("content", ()))
    exit_code = " and the exit code" if "complete" in body else ""
    return f"{rows} history rows{exit_code} of {run.id}"


def _to_json(value: object) -> bytes:
    return json.dumps(value).encode()
