"""Describing a call once, for all the times that a line makes it.

A loop may make one call a million times. Around a collective the processor's caches are cold, and
each line of Python costs five times what it usually does, so a repeated call only looks up its
`CallSite`.

The description includes the tensors whose strides the backend will not honour (`views_of`). A
backend may take a tensor's first address and its number of elements, and treat that as one block of
memory. For `matrix[:, 0]` the block holds the wrong elements. For a transposed or channels_last
tensor it holds the right ones in another order, which is harmless only if all ranks use that order.
"""

import math
import sys
from collections.abc import Hashable, Iterator
from dataclasses import replace
from operator import attrgetter
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from pytest_ddp._common.stacks import site_id
from pytest_ddp._compat.torch import files, operators, work
from pytest_ddp._compat.torch.operators import Operator
from pytest_ddp._probe import callers
from pytest_ddp._probe.groups import KnownGroup
from pytest_ddp._probe.threads import CallSite, ThreadNotes, Waiting
from pytest_ddp.trace.calls import OWN_PART, Call, Payload, Posted, TensorSpec, TensorView
from pytest_ddp.trace.journal import JournalWriter

_POSITION = attrgetter("f_code.co_filename", "f_code.co_firstlineno", "f_lasti")
_MESSAGES = ("send", "recv_")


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
        posted = _how_posted(thread, frames) if operator.name in _MESSAGES else None
        whole_key = key, group, via, posted, group.current_streams(), *map(_POSITION, frames)
        is_unique = sys.exc_info()[1] is not None  # Its description holds for this one call.
        site = None if is_unique else self._all.get(whole_key)
        if site is None:
            arguments = operator.by_name(args)
            site = self._define(operator.name, arguments, group, thread, frames, via, posted)
            if site is not None and not is_unique:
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
        posted: Posted | None,
    ) -> CallSite | None:
        given = operators.read(name, arguments, group.id.members)
        if given is None:
            return None
        device, synchronous = operators.device_type(arguments), not arguments.get("async_op", True)
        backend, size = group.backend(device), len(group.id.members)
        stream = work.current_stream(device) if backend.queues else None
        call = _describe(given, group, thread, frames, via, stream)
        call = replace(
            call,
            views=views_of(name, arguments, backend.name, size, direct=call.direct),
            is_on_activations=operators.has_grad_fn(arguments)
            or any(frame.function == "forward" for frame in call.stack),
        )
        is_buffered = work.is_buffered.get()
        if backend.queues or is_buffered is not None:
            is_unbuffered = call.kind == "send" and is_buffered is False
            call = replace(call, posted=posted, is_unbuffered=is_unbuffered)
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
            is_point_to_point=given.kind in ("send", "recv"),
            is_recv=given.kind == "recv",
            label=f"{call.kind} ({call.place})" if call.place else call.kind,
            from_any_source=given.kind == "recv" and given.peer is None,
            stream=stream,
            holds_stream=synchronous and stream is not None,
            async_site=call.async_site,
            is_on_nccl=backend.queues or is_buffered is not None,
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
        call = _describe(operators.CallArguments(kind), group, thread, frames, "", None)
        return CallSite(self._journal.define(call), thread, group, timeout=timeout)


def _how_posted(thread: ThreadNotes, frames: list[FrameType]) -> Posted:
    earlier, thread.batch = thread.batch, work.batch_of(frames)
    if thread.batch is None:
        return "alone"
    return "later in a batch" if thread.batch is earlier else "first in a batch"


def _describe(
    given: operators.CallArguments,
    group: KnownGroup,
    thread: ThreadNotes,
    frames: list[FrameType],
    via: str,
    stream: int | None,
) -> Call:
    """Describe a call for the journal. `frames` led to it, innermost first."""
    stack, error = callers.stack_of(frames), sys.exc_info()[1]
    return Call(
        kind=given.kind,
        group=group.id,
        gives=_payloads(given.gives),
        takes=_payloads(given.takes),
        reduce_op=given.reduce_op,
        peer=given.peer,
        stack=callers.without_plumbing(stack),
        site=callers.users_frame(stack) or thread.started_at or next(iter(stack), None),
        direct=callers.is_direct(stack),
        via=via or callers.object_collective(stack),
        thread_name=thread.name,
        scope=thread.scope,
        stream=stream,
        handling="" if error is None else callers.describe(error),
        exception_escapes=error is not None and callers.escapes(error, frames),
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


class _Use(NamedTuple):
    """What the backends do with one tensor of a call."""

    #: It works on the tensor's "memory", on a contiguous "copy", or on a "clone", which closes the
    #: gaps and keeps the order. Found by running each operator.
    gloo: Literal["memory", "copy", "clone"]
    #: With "checks" it refuses all but contiguous and channels_last tensors. Read from torch's
    #: ProcessGroupNCCL.cpp.
    nccl: Literal["memory", "copy", "checks"]


_CHECKED = _Use("memory", "checks")
_RAW = _Use("memory", "memory")
_RAW_ON_NCCL = _Use("copy", "memory")
_CHECKED_ON_NCCL = _Use("copy", "checks")
#: By operator, the use of its output and of its input, or of the tensor that is both. Gloo's send
#: and recv refuse any tensor that is not contiguous.
_USES: dict[str, tuple[_Use, ...]] = {
    "allreduce_": (_CHECKED,),
    "broadcast_": (_CHECKED,),
    "reduce_": (_CHECKED,),
    "allreduce_coalesced_": (_RAW_ON_NCCL,),
    "send": (_RAW_ON_NCCL,),
    "recv_": (_RAW_ON_NCCL,),
    "allgather_": (_Use("copy", "copy"), _CHECKED_ON_NCCL),
    "_allgather_base_": (_CHECKED_ON_NCCL, _CHECKED_ON_NCCL),
    "allgather_into_tensor_coalesced_": (_RAW_ON_NCCL, _RAW_ON_NCCL),
    "gather_": (_RAW_ON_NCCL, _RAW_ON_NCCL),
    "gather_into_tensor_": (_RAW_ON_NCCL, _RAW_ON_NCCL),
    "scatter_": (_RAW, _RAW),
    "reduce_scatter_": (_CHECKED, _Use("clone", "copy")),
    "_reduce_scatter_base_": (_RAW_ON_NCCL, _Use("clone", "memory")),
    "reduce_scatter_tensor_coalesced_": (_RAW_ON_NCCL, _Use("clone", "memory")),
    "alltoall_": (_RAW_ON_NCCL, _RAW_ON_NCCL),
    "alltoall_base_": (_RAW, _RAW),
}
#: Their input has a tensor for each member, which ends up in that member's output.
_SCATTERING = ("scatter_", "reduce_scatter_")


def views_of(
    operator: str, arguments: dict[str, Any], backend: str, size: int, *, direct: bool
) -> tuple[TensorView, ...]:
    """Describe the tensors that are at fault, and those whose order the ranks must agree on.

    On Gloo, what only NCCL would mishandle counts if the call is `direct`. A library may have
    looked at the backend.
    """
    on_gloo = backend == "gloo"
    if operator not in _USES or not (on_gloo or backend.startswith("nccl")):
        return ()
    uses = _USES[operator]
    sides = [operators.dense_tensors(value) for value in list(arguments.values())[: len(uses)]]
    roles = ("output", "input") if len(uses) == 2 else ("tensor",)
    # A rank that is alone in its group exchanges nothing, though it may copy input to output.
    moves_memory = size > 1 or uses[-1] == _RAW
    found = []
    for role, use, tensors, others in zip(roles, uses, sides, reversed(sides), strict=True):
        others_are_plain = bool(others) and all(other.is_contiguous() for other in others)
        is_raw = moves_memory and use.gloo == "memory"
        has_order = is_raw or (moves_memory and on_gloo and use.gloo == "clone")
        for index, tensor in enumerate(tensors):
            flaw = _flaw(tensor)
            if flaw == "overlap" and on_gloo and use.gloo == "copy" and role != "input":
                continue  # Gloo's copy into it raises.
            nccl = _on_nccl(flaw, use, others_are_plain=others_are_plain)
            wrong_on_gloo = is_raw and flaw in ("gaps", "overlap")
            at_fault = wrong_on_gloo or (bool(nccl) and (direct or not on_gloo))
            if at_fault or (has_order and tensor.numel() > 0):
                dtype = str(tensor.dtype).removeprefix("torch.")
                part = OWN_PART if operator in _SCATTERING and role == "output" else index
                view = TensorView(
                    role, dtype, tuple(tensor.shape), tensor.stride(), part, _order(tensor)
                )
                if at_fault:
                    view = view._replace(flaw=flaw, wrong_on_gloo=wrong_on_gloo, on_nccl=nccl)
                found.append(view)
    return tuple(found)


def _flaw(tensor: torch.Tensor) -> str:
    """Return a `TensorView.flaw`; none for a contiguous or a channels_last tensor."""
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=each) for each in formats):
        return ""
    filled = 1
    for stride, length, _ in reversed(list(_dimensions(tensor))):
        if stride != filled:
            return "overlap" if stride == 0 else "gaps"
        filled *= length
    return "permuted"


def _on_nccl(flaw: str, use: _Use, *, others_are_plain: bool) -> str:
    """Return its `on_nccl`. `others_are_plain` is of the tensors on the call's other side."""
    if not flaw or use.nccl == "copy":
        return ""
    if use.nccl == "checks":
        return "refused"
    return "unsupported" if flaw != "permuted" or others_are_plain else ""


def _dimensions(tensor: torch.Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each dimension's stride, length and contiguous stride, outermost in memory first."""
    shape, strides = tensor.shape, tensor.stride()
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        if shape[dim] > 1:
            yield strides[dim], shape[dim], math.prod(shape[dim + 1 :])


def _order(tensor: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """Return a view's `order`: the length and the contiguous stride of each run of dimensions.

    A leading run that is in its usual place is left out, so the number of rows does not matter.
    """
    runs: list[tuple[int, int]] = []
    for stride, length, usual in _dimensions(tensor):
        if stride == 0:
            return ()
        if runs and runs[-1][1] == length * usual:
            length *= runs.pop()[0]
        runs.append((length, usual))
    return tuple(runs[1:] if runs and math.prod(runs[0]) == tensor.numel() else runs)
