"""Routing requests, applying faults, and noting what went unanswered or was lost.

Below the service's root:

    [/rank/N]/graphql
    [/rank/N]/files/ENTITY/PROJECT/RUN/file_stream
    [/rank/N]/upload/OWNER/NAME
    [/rank/N]/blobs/DIGEST
    /control/...            for the test's handle
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from pytest_ddp._wandb.server import faults, root_fields, snapshot
from pytest_ddp._wandb.server.caller import Caller
from pytest_ddp._wandb.server.errors import Refusal, Unanswerable, checked_name
from pytest_ddp._wandb.server.executor import Operation
from pytest_ddp._wandb.server.faults import Fault
from pytest_ddp._wandb.server.runs import HISTORY
from pytest_ddp._wandb.server.store import Store

_RANK = re.compile(r"/rank/(\d{1,6})(?=/)")
_STREAM = re.compile(r"/files/([^/]*)/([^/]+)/([^/]+)/file_stream")
_UPLOAD = re.compile(r"/upload/([^/]+)/(.*)")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


@dataclass(frozen=True)
class Request:
    method: str
    #: Below the service's root.
    path: str
    body: bytes
    #: The service's root as the client knows it, which on another machine is a relay's.
    url: str
    #: Tells the writers of a shared run apart.
    client_id: str = ""


@dataclass
class Reply:
    status: int
    body: bytes
    fault: Fault | None = None
    #: To be called once the client is known to have got it.
    delivered: Callable[[], object] = field(default=lambda: None)


@dataclass(frozen=True)
class _Action:
    """A client's request, understood but not yet carried out."""

    route: str
    #: The GraphQL operation, or what the request carries.
    label: str
    perform: Callable[[], object]
    carries_data: bool = True


class App:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reset()

    def handle(self, request: Request) -> Reply:
        with self._lock:
            try:
                return self._route(request)
            except Refusal as refusal:
                status, reason = refusal.status, str(refusal)
            except _MALFORMED as error:
                status, reason = 400, f"malformed request ({type(error).__name__}: {error})"
        return self.refuse(f"{request.method} {request.path}", status, reason)

    def refuse(self, what: str, status: int, reason: str) -> Reply:
        with self._lock:
            self._unanswered[f"{what:.200}: {status}, {reason:.300}"] = None
        return Reply(status, _json({"errors": [{"message": reason}]}))

    def _reset(self) -> None:
        self._store = Store()
        self._faults: list[Fault] = []
        self._unanswered: dict[str, None] = {}
        self._nulls: dict[str, None] = {}
        self._lost: dict[bytes, str] = {}
        self._undelivered: dict[bytes, bytes] = {}

    def _route(self, request: Request) -> Reply:
        prefix = _RANK.match(request.path)
        path = request.path[prefix.end() :] if prefix else request.path
        rank = int(prefix[1]) if prefix else None
        caller = Caller(self._store, rank, request.url + (prefix[0] if prefix else ""))
        if path.startswith("/control/"):
            return Reply(200, _json(self._control(request.method, path[9:], request.body)))
        if request.method == "GET" and path[7:] in self._store.blobs:
            return Reply(200, self._store.blobs[path[7:]])
        return self._carry_out(self._understand(caller, request, path), request, rank)

    def _understand(self, caller: Caller, request: Request, path: str) -> _Action:
        if request.method == "POST" and path == "/graphql":
            operation = Operation(json.loads(request.body))
            execute = lambda: self._execute(caller, operation)  # noqa: E731
            return _Action("graphql", operation.name, execute, operation.is_mutation)
        if request.method == "POST" and (match := _STREAM.fullmatch(path)):
            run, body = caller.store.run(*map(unquote, match.groups())), json.loads(request.body)
            rows = len((body.get("files") or {}).get(HISTORY, {}).get("content", ()))
            label = f"{rows} history rows{' and the exit code' * ('complete' in body)} of {run.id}"
            writer = caller.rank, request.client_id
            return _Action("file_stream", label, lambda: run.stream(writer, body))
        if request.method == "PUT" and (match := _UPLOAD.fullmatch(path)):
            owner, name = match[1], checked_name(unquote(match[2]))
            return _Action("upload", name, lambda: caller.store.upload(owner, name, request.body))
        raise Refusal(404, "there is no such route")

    def _carry_out(self, action: _Action, request: Request, rank: int | None) -> Reply:
        fault = faults.take(self._faults, action.route, rank, action.label)
        if not (fault or self._lost or self._undelivered):
            return Reply(200, _json(action.perform() or {}))
        # A retry repeats the request to the byte.
        key = hashlib.sha256(request.path.encode() + request.body).digest()
        if fault and fault.blocks:
            if action.carries_data and key not in self._undelivered:
                sender = "" if rank is None else f" from rank {rank}"
                self._lost[key] = f"{action.route}{sender}: {action.label}"
            return Reply(fault.status or 500, _json({"error": "a fault of the test's"}), fault)
        self._lost.pop(key, None)
        undelivered = self._undelivered
        body = undelivered.pop(key, None) or _json(action.perform() or {})
        if fault and action.carries_data:
            undelivered[key] = body
        return Reply(200, body, fault, lambda: undelivered.pop(key, None))

    def _execute(self, caller: Caller, operation: Operation) -> dict[str, Any]:
        root = root_fields.mutations if operation.is_mutation else root_fields.queries
        try:
            data = operation.execute(root(caller))
        except Unanswerable as error:
            self._unanswered[f"{operation.name}: {error}"] = None
            return {"errors": [{"message": f"pytest-ddp's mock W&B service: {error}"}]}
        for path in sorted(operation.unknown_fields):
            self._nulls[f"{operation.name}: {path} was answered with null"] = None
        return {"data": data}

    def _control(self, method: str, command: str, body: bytes) -> object:
        match method, command:
            case "GET", "runs":
                return snapshot.describe_runs(self._store)
            case "GET", "problems":
                found = {"unanswered": self._unanswered, "nulls": self._nulls}
                return {"lost": list(self._lost.values())} | {k: list(v) for k, v in found.items()}
            case "POST", "faults":
                self._faults.append(Fault(**json.loads(body)))
            case "DELETE", "faults":
                self._faults.clear()
            case "POST", "reset":
                self._reset()
            case _:
                raise Refusal(404, "there is no such route")
        return None


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
