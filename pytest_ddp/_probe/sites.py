"""Working out once what is the same each time that a line makes a call.

A loop may make one call a million times. Around a collective the processor's caches are cold, and
each step of Python costs five times what it usually does, so a repeated call only looks up its
`CallSite`.
"""

import sys
from collections.abc import Hashable
from dataclasses import replace
from operator import attrgetter
from types import FrameType
from typing import Any

from pytest_ddp._common.stacks import site_id
from pytest_ddp._compat.torch import files, operators, work
from pytest_ddp._compat.torch.dispatcher import Operator
from pytest_ddp._probe import callers, handling
from pytest_ddp._probe.groups import KnownGroup
from pytest_ddp._probe.notes import CallSite, ThreadNotes, Waiting
from pytest_ddp._probe.views import views_of
from pytest_ddp.trace.calls import Call, Payload, TensorSpec
from pytest_ddp.trace.journal import JournalWriter

_POSITION = attrgetter("f_code.co_filename", "f_code.co_firstlineno", "f_lasti")


class Sites:
    """The call sites that this process has used of late."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        #: The sites whose every call is alike, by arguments, thread and `callers.fingerprint`.
        self.plain: dict[Hashable, CallSite] = journal.new_cache()
        #: All sites, by whatever else tells them apart as well.
        self._all: dict[Hashable, CallSite] = journal.new_cache()

    def of_operator(
        self,
        key: Hashable,
        operator: Operator,
        args: tuple[Any, ...],
        group: KnownGroup,
        thread: ThreadNotes,
        frames: list[FrameType],
        via: str,
    ) -> CallSite | None:
        """Find or define the site of a call. Return None if torch is bound to refuse the call."""
        if sys.exc_info()[1] is not None:  # Its description holds for this one call.
            return self._define(operator.name, operator.by_name(args), group, thread, frames, via)
        whole_key = key, group, via, group.current_streams(), *map(_POSITION, frames)
        site = self._all.get(whole_key)
        if site is None:
            site = self._define(operator.name, operator.by_name(args), group, thread, frames, via)
            if site is None:
                return None
            self._all[whole_key] = site
        return site

    def _define(
        self,
        name: str,
        arguments: dict[str, Any],
        group: KnownGroup,
        thread: ThreadNotes,
        frames: list[FrameType],
        via: str,
    ) -> CallSite | None:
        request = operators.read(name, arguments, group.id.members)
        if request is None:
            return None
        device, synchronous = operators.device_type(arguments), not arguments.get("async_op", True)
        backend, size = group.backend(device), len(group.id.members)
        stream = work.current_stream(device) if backend.queues else None
        call = _describe(request, group, thread, frames, via, stream)
        call = replace(
            call,
            views=views_of(name, arguments, backend.name, size, direct=call.direct),
            is_on_activations=operators.has_grad_fn(arguments)
            or any(frame.function == "forward" for frame in call.stack),
        )
        waiting = _waiting_of(frames, synchronous=synchronous)
        if waiting == "tensor":
            call = replace(call, is_async=True)
        elif waiting == "work" and work.is_async(frames):
            has_result = device == "cpu" and stream is None and call.kind not in ("send", "barrier")
            name = site_id(call.stack, call.kind) if has_result else ""
            call = replace(call, is_async=True, async_site=name)
        return CallSite(
            self._journal.define(call),
            thread,
            group,
            device,
            operators.timeout(arguments),
            arguments.get("tag", 0) if stream is None else 0,  # NCCL ignores tags.
            waiting,
            is_point_to_point=request.kind in ("send", "recv"),
            is_recv=request.kind == "recv",
            label=f"{call.kind} ({call.place})" if call.place else call.kind,
            from_any_source=request.kind == "recv" and request.peer is None,
            stream=stream,
            holds_stream=synchronous and stream is not None,
            async_site=call.async_site,
        )

    def of_blocking_call(
        self,
        kind: str,
        group: KnownGroup,
        thread: ThreadNotes,
        frames: list[FrameType],
        timeout: float | None,
    ) -> CallSite:
        """Define a call that is no operator's, and in which all members of a group meet."""
        call = _describe(operators.Request(kind), group, thread, frames, "", None)
        return CallSite(self._journal.define(call), thread, group, timeout=timeout)


def _describe(
    request: operators.Request,
    group: KnownGroup,
    thread: ThreadNotes,
    frames: list[FrameType],
    via: str,
    stream: int | None,
) -> Call:
    """Describe a call for the journal. `frames` led to it, innermost first."""
    stack, error = callers.stack_of(frames), sys.exc_info()[1]
    return Call(
        kind=request.kind,
        group=group.id,
        gives=_payloads(request.gives),
        takes=_payloads(request.takes),
        reduce_op=request.reduce_op,
        peer=request.peer,
        stack=callers.without_plumbing(stack),
        site=callers.users_frame(stack) or thread.started_at or next(iter(stack), None),
        direct=callers.is_direct(stack),
        via=via or callers.object_collective(stack),
        thread_name=thread.name,
        scope=thread.scope,
        stream=stream,
        handling="" if error is None else handling.describe(error),
        exception_escapes=error is not None and handling.escapes(error, frames),
    )


def _waiting_of(frames: list[FrameType], *, synchronous: bool) -> Waiting:
    """Tell from the innermost frame how a call will be waited for."""
    path = frames[0].f_code.co_filename if frames else files.COLLECTIVES
    if path == files.COLLECTIVES:
        return "at_once" if synchronous else "work"
    return "tensor" if path in files.C10D else "native"


def _payloads(side: operators.Side) -> tuple[Payload, ...]:
    return tuple(
        tuple(TensorSpec(str(dtype).replace("torch.", ""), tuple(dims)) for dtype, dims in payload)
        for payload in side
    )
