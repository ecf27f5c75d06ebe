"""The events that an observer writes about its process.

Each has a `time`, in nanoseconds since the epoch. A `serial` counts the calls of one process, from
1. A `thread` is `MAIN_THREAD`, or the kernel's id of another thread.

A blocking all_reduce on Gloo gives `CallBegan`, `CallReturned`, `WaitBegan` and `WaitEnded`. On
NCCL it only joins a stream, and gives `CallBegan`, `CallReturned` and `StreamWaits`.
"""

from typing import Literal, NamedTuple

from pytest_ddp._compat.file_operations import Kind
from pytest_ddp._protocol.encoding import Message
from pytest_ddp.trace.calls import TEST_SCOPE, Call, Model

MAIN_THREAD = 0

#: What a thread has done since the sample before:
#:   running    it has run, or is ready to, and has got on in its Python code
#:   spinning   it has run, or is ready to, but is still inside the same native function
#:   asleep     it has not run at all
#:   locked     it has not run at all, and sleeps on a lock that only its own process can free
Activity = Literal["running", "spinning", "asleep", "locked"]

#: What was done to the `Work` of a send or a recv:
#:   dropped       it was freed, and nobody had waited for it
#:   never kept    the same, for a recv, on the very line that posted it
#:   waited twice  a wait for it began after another had returned
Misuse = Literal["dropped", "never kept", "waited twice"]
ForwardMode = Literal["train", "no_sync", "eval", "no_grad"]


class RequestBegan(NamedTuple):
    """The process has begun a piece of work that all ranks know by the number `request`."""

    time: int
    request: int


class RequestEnded(NamedTuple):
    """The main thread will make no further call in this request. Other threads may."""

    time: int


class CallBegan(NamedTuple):
    """A thread is about to make a call, which torch may yet refuse."""

    time: int
    thread: int
    serial: int
    call: Call
    tag: int = 0
    model: Model | None = None


class CallReturned(NamedTuple):
    """The backend has accepted the call. As a rule it has not completed it yet."""

    time: int
    serial: int


class CallRefused(NamedTuple):
    """The call raised before it reached another rank, and so was never made."""

    time: int
    serial: int


class CallFailed(NamedTuple):
    """A call that was made has raised, or a wait for it has."""

    time: int
    serial: int
    error: str
    #: False if only the wait gave up, and the call can still complete.
    final: bool = True


class CallExpired(NamedTuple):
    """The timeout has passed of a call whose errors go unseen, to native code or a future."""

    time: int
    serial: int


class MessagePassed(NamedTuple):
    """A send or a recv has completed."""

    time: int
    serial: int
    #: For a recv from any source, the global rank that the message came from.
    source: int | None = None


class WorkMisused(NamedTuple):
    """The `Work` of a send or a recv was used in a way that can keep Gloo from completing it."""

    time: int
    serial: int
    how: Misuse
    #: The call and its line, as a report names them.
    label: str


class WaitBegan(NamedTuple):
    """A thread begins to wait until all of these calls have completed."""

    time: int
    thread: int
    serials: tuple[int, ...]
    #: The wait is inside the call itself, where the thread may poll and never sleep.
    inside_call: bool = False


class WaitEnded(NamedTuple):
    """The thread's innermost wait has returned or raised."""

    time: int
    thread: int


class StreamWaits(NamedTuple):
    """What is queued on this stream from now on starts only once that call has completed."""

    time: int
    stream: int
    serial: int


class ForwardBegan(NamedTuple):
    """A DDP model, or the root of an FSDP model, begins a forward pass."""

    time: int
    #: "eval" is eval mode with gradients on, and "no_sync" is training without a reduction.
    mode: ForwardMode
    #: The user's line, and how often that has run this model in this request, from 1.
    place: str
    number: int
    #: The wrapper makes a collective in this pass, even without gradients.
    communicates: bool = False
    #: No backward pass has begun since that line last ran this model.
    repeats_without_backward: bool = False


class BackwardBegan(NamedTuple):
    """An outermost backward pass begins."""

    time: int


class GradientsMissing(NamedTuple):
    """A backward pass has ended, and a DDP model still waits for these parameters' gradients."""

    time: int
    parameters: tuple[str, ...]
    #: The model was given `find_unused_parameters=True`.
    looks_for_unused: bool = False


class ScalerSkipped(NamedTuple):
    """A GradScaler has found an inf or a NaN, and leaves the optimizer's step out."""

    time: int


class ThreadSample(NamedTuple):
    """What one thread that may run the user's code was doing."""

    thread: int
    name: str
    activity: Activity
    #: Calls that it waits for in native code, where no `WaitBegan` can be written.
    native_waits: tuple[int, ...] = ()
    #: Those are one call, which has not returned yet.
    inside_call: bool = False
    #: The seconds after which its wait gives up by itself; None if it never does.
    gives_up_in: float | None = None
    #: The request in which it was started.
    started_in: int = 0
    #: It is the worker of a thread pool, and is running a job that was submitted to that.
    runs_a_job: bool = False
    #: At this very moment it has a core, or waits for one.
    is_runnable: bool = False


class ThreadsSampled(NamedTuple):
    """A look at the process's threads. Once a request has ended, the main thread is left out."""

    time: int
    threads: tuple[ThreadSample, ...]
    #: No thread of the process has run since the last look, native threads included.
    quiet: bool = False


class FileAccessed(NamedTuple):
    """A thread is about to act on a file or a folder. Only a step with a `Watch` has these."""

    time: int
    thread: int
    kind: Kind
    #: With links resolved. For a rename, the new name.
    path: str
    #: Names the stack and the kind. With `occurrence`, which counts the accesses from that site in
    #: this step from 0, it names the same access in another run, whatever its path is there.
    site: str
    occurrence: int
    #: The user's line, as a report shows it.
    place: str
    #: For a rename, the old name.
    source: str = ""
    #: The path as the program named it, if a link leads from there to `path`.
    alias: str = ""
    existed: bool = False
    #: A kill can come in the middle of it.
    has_middle: bool = False
    #: The thread stops here, as the `Watch` has asked.
    stops: bool = False
    #: As in `Call`.
    scope: int = TEST_SCOPE
    #: The nanoseconds since the thread was started; None if that is not known.
    thread_age: int | None = None
    #: The fields of the `Frame` that `place` begins with.
    users_line: tuple[str, int, str] | None = None
    #: The common trainer that makes it, with no code of the user's in between; or "".
    trainer: str = ""
    #: If it is part of a call such as `makedirs(exist_ok=True)`, the top folder that it may make.
    ensures: str = ""


class AccessResumed(NamedTuple):
    """The thread that has stopped at an access makes it now."""

    time: int


class ResultHeld(NamedTuple):
    """The result of an async call is kept back until it is waited for."""

    time: int
    #: The call and its line, as a report names them.
    label: str


class OptimizerStepped(NamedTuple):
    """An optimizer has made an update of this step. `_probe/steps.py` defines both words."""

    time: int
    number: int
    #: The program has a handler for SIGTERM.
    handles_sigterm: bool
    #: The user's line, as a report shows it.
    place: str = ""
    #: One for each of its parameter groups.
    learning_rates: tuple[float, ...] = ()


class BodyBegan(NamedTuple):
    """A test's body, an example, a function or a script begins. Steps count from here."""

    time: int


class TrainingBegan(NamedTuple):
    """The first forward pass with gradients on is about to begin."""

    time: int


class BatchTrained(NamedTuple):
    """A backward pass has gone through a forward pass on tensors of these shapes."""

    time: int
    shapes: tuple[tuple[int, ...], ...]
    place: str


class Recorded(NamedTuple):
    """A recorder hands over one of the records in `trace.records`."""

    time: int
    record: Message


class RecordingEnded(NamedTuple):
    """The user's code has returned, and all that these checks need is in the journal."""

    time: int
    checks: tuple[str, ...]
    #: The rank had a process group, or has made one meanwhile.
    had_group: bool = True


class FaultInjected(NamedTuple):
    """A `Fault` of this kind is about to fire."""

    time: int
    kind: str
    #: Its place in the test's `inject=`; None for one that a check injects.
    position: int | None = None


class SignalHandled(NamedTuple):
    """The program's handler of the SIGTERM that it was sent has returned, and not raised."""

    time: int


class RecordingStopped(NamedTuple):
    """The calls of this process can no longer be paired with those of the others."""

    time: int


Event = (
    RequestBegan
    | RequestEnded
    | CallBegan
    | CallReturned
    | CallRefused
    | CallFailed
    | CallExpired
    | MessagePassed
    | WorkMisused
    | WaitBegan
    | WaitEnded
    | StreamWaits
    | ForwardBegan
    | BackwardBegan
    | GradientsMissing
    | ScalerSkipped
    | ThreadsSampled
    | FileAccessed
    | AccessResumed
    | FaultInjected
    | ResultHeld
    | OptimizerStepped
    | BodyBegan
    | TrainingBegan
    | BatchTrained
    | Recorded
    | RecordingEnded
    | SignalHandled
    | RecordingStopped
)
