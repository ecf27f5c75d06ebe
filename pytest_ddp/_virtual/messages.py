"""`send` and `recv` as NCCL has them, on Gloo.

NCCL ignores tags, and a small send completes before it is received. Its `Work` may be dropped,
polled, or waited for twice, and on Gloo each of those loses the message or hangs. So a thread waits
for Gloo's `Work`, and the program's waits are for that thread.

The first message from one rank to another connects the two, and its call blocks until both post it.
"""

import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat.torch import work as compat

__tracebackhide__ = True

#: The default of NCCL_BUFFSIZE. A larger send waits for its recv on NCCL too.
_BUFFER_BYTES = 4 << 20
#: The seconds for which an exit waits for a peer to receive what was sent. NCCL's default timeout.
_EXIT_TIMEOUT = 600.0
#: Gloo's tags for a group's own communicator and for those of its pairs. No program uses them.
GROUP_TAG, PAIR_TAG = 2**30, 2**30 + 1
_wait_on_gloo = dist.Work.wait
_threads: "weakref.WeakKeyDictionary[threading.Thread, _Message]" = weakref.WeakKeyDictionary()


class _Message:
    """One send or recv, from when it is posted until Gloo has completed it."""

    def __init__(self, *, is_buffered: bool, connects: bool) -> None:
        self.is_buffered, self.connects = is_buffered, connects
        #: For a send, the recv that must complete before it starts.
        self.behind: _Message | None = None
        self.done = threading.Event()
        self.error: Exception | None = None

    def complete(self, work: dist.Work, group: dist.ProcessGroup) -> None:
        """Wait for Gloo. The group must outlive that, even if the program destroys it."""
        try:
            _wait_on_gloo(work)
        except RuntimeError as error:
            self.error = error
        self.done.set()


class Communicator:
    """One rank's part in a communicator, whose messages meet only each other."""

    def __init__(self, tag: int, *, is_for_batches: bool) -> None:
        self._tag, self._is_for_batches = tag, is_for_batches
        #: Each "send" and "recv", with its peer, that needs no connecting.
        self.connected: set[tuple[str, int]] = set()
        self._latest_recvs: dict[int, _Message] = {}

    def post(
        self,
        call: str,
        method: Callable[..., dist.Work],
        group: dist.ProcessGroup,
        tensors: list[Tensor],
        peer: int,
    ) -> dist.Work:
        is_buffered = call == "send" and tensors[0].nbytes <= _BUFFER_BYTES
        if is_buffered and tensors[0].is_contiguous():
            tensors = [tensors[0].detach().clone()]
        token = compat.is_buffered.set(is_buffered)
        try:
            work = method(group, tensors, peer, self._tag)
        finally:
            compat.is_buffered.reset(token)
        message = _Message(is_buffered=is_buffered, connects=(call, peer) not in self.connected)
        self.connected.add((call, peer))
        if call == "send":
            message.behind = self._latest_recvs.get(peer)
        elif not self._is_for_batches:
            self._latest_recvs[peer] = message
        compat.imitated[work] = message
        thread = threading.Thread(target=message.complete, args=(work, group), daemon=True)
        _threads[thread] = message
        thread.start()
        return work


def await_connections(works: list[dist.Work]) -> None:
    """Block until the peers have posted their halves of those messages that connect them."""
    for message in map(compat.imitated.get, works):
        if message is not None and message.connects:
            message.done.wait()  # Gloo's wait ends at the group's timeout.


def wait(original: Callable[..., bool], work: dist.Work, *args: Any, **kwargs: Any) -> bool:
    """Take the place of `Work.wait`."""
    if (message := compat.imitated.get(work)) is None:
        return original(work, *args, **kwargs)
    timeout: timedelta | None = next(iter((*args, *kwargs.values())), None)
    awaited = message.behind if message.is_buffered else message
    if awaited and not awaited.done.wait(timeout.total_seconds() if timeout else None):
        raise dist.DistBackendError(f"the send or recv has not completed in {timeout}")
    if message.error is not None:
        raise message.error
    return True


def deliver_buffered() -> None:
    """Wait until the sends that returned at once have been received.

    Their threads must end too: one that frees a group as the interpreter exits aborts the process.
    """
    deadline = time.monotonic() + _EXIT_TIMEOUT
    for thread, message in list(_threads.items()):
        if message.is_buffered or message.done.is_set():
            thread.join(max(0.0, deadline - time.monotonic()))


class Batch(dist.Work):
    """NCCL gives one `Work` for all the messages of a `batch_isend_irecv`."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all([work.wait(timeout) for work in self._works])  # noqa: C419

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def post_batch(original: Callable[..., list[dist.Work]], ops: list[dist.P2POp]) -> list[dist.Work]:
    """Do `batch_isend_irecv`, in which NCCL also lets a rank send to itself."""
    own = [op for op in ops if op.peer == dist.get_rank()]
    sends = [op.tensor for op in own if op.op is dist.isend]
    receives = [op.tensor for op in own if op.op is dist.irecv]
    if len(sends) != len(receives):
        raise dist.DistBackendError("NCCL error: invalid usage. A send to self has no recv")
    for sent, received in zip(sends, receives, strict=True):
        received.data.copy_(sent.view_as(received))
    others = [op for op in ops if op.peer != dist.get_rank()]
    return [Batch(original(others) if others else [])]
