"""What is known about a call of a collective, of send or of recv, apart from when it was made."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_ddp._common.stacks import Frame, short_place

#: The labels of the two groups that users know by a name and not by their members.
DEFAULT_GROUP, GATHER_GROUP = "default", "ddp.gather"
#: Values of `Call.via`.
DDP_BACKWARD, DDP_FORWARD, DDP_CONSTRUCTOR = "DDP backward", "DDP forward", "DDP constructor"
#: The `Call.scope` of a call that belongs to the running test.
TEST_SCOPE = 0
#: The `TensorView.part` of an output that takes the part for its own rank.
OWN_PART = -1

Posted = Literal["alone", "first in a batch", "later in a batch"]


class TensorSpec(NamedTuple):
    """The dtype and the shape of a tensor."""

    dtype: str
    dims: tuple[int, ...]


#: The tensors that pass from one rank to another in a call.
Payload = tuple[TensorSpec, ...]


class TensorView(NamedTuple):
    """How one tensor of a call lies in memory, where that matters to a backend."""

    #: "input", "output", or "tensor" in a call that has only one.
    role: str
    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    #: Tensors with the same part meet in memory, so they need the same `order`.
    part: int
    #: Equal for tensors whose elements follow each other alike. Empty for a contiguous one.
    order: tuple[tuple[int, int], ...]
    #: If the tensor is at fault by itself: "gaps", "overlap" or "permuted".
    flaw: str = ""
    wrong_on_gloo: bool = False
    #: With a flaw, "refused", or "unsupported" where NCCL may not check.
    on_nccl: str = ""


class GroupId(NamedTuple):
    """Names a process group alike on all of its members."""

    label: str
    #: Counts the groups that have had this label, which torch uses again after a destroy.
    generation: int
    #: Global ranks, in the order of their ranks in the group.
    members: tuple[int, ...]


class BuildOrder(NamedTuple):
    """When a rank wrapped a model. Ranks that run the same code give a model the same order."""

    request: int
    #: The model was the `number`th, from 1, of the `total` that the rank wrapped in that request.
    #: DDP models are counted for each process group.
    number: int
    total: int


class Model(NamedTuple):
    """The DDP model or the FSDP unit on whose behalf a call is made."""

    kind: Literal["DDP", "FSDP"]
    #: That of the DDP model, or of the FSDP unit's root. None if it was not seen being wrapped.
    order: BuildOrder | None
    #: The unit's name below its root; empty for a root and for DDP.
    path: str
    #: What a report calls it, and its root.
    name: str
    root_name: str
    #: The parameters whose gradients an FSDP unit reduces, if those are not all of its own.
    gradients: str = ""
    #: Then, its trainable parameters that have none.
    unused: str = ""


@dataclass(frozen=True, eq=False)
class Call:
    """A call's arguments and origin. A loop makes the same call many times, and shares one."""

    kind: str
    group: GroupId
    #: What goes to each member; one entry if all get the same, none if nothing is sent.
    gives: tuple[Payload, ...] = ()
    #: Likewise, what is expected from each member.
    takes: tuple[Payload, ...] = ()
    views: tuple[TensorView, ...] = field(default=(), kw_only=True)
    reduce_op: str = ""
    #: The global rank of the root, or of the other end of a send or recv. None for any source.
    peer: int | None = None
    #: The frames that led to the call, outermost first, without those that every call has.
    stack: tuple[Frame, ...] = ()
    #: The user's innermost line. In a thread that has none, the line that started the thread.
    site: Frame | None = None
    #: Whether the user's code called torch.distributed itself, and not through a library.
    direct: bool = True
    #: What the user called, if that has a name of its own, such as `DDP_BACKWARD`.
    via: str = ""
    #: The name of the thread that made the call. Empty for the main thread, and for the threads
    #: in which torch works for it.
    thread_name: str = ""
    #: `TEST_SCOPE`, or the depth in the tree of tests of the longer-lived owner of the call.
    scope: int = TEST_SCOPE
    #: On a backend that only queues its calls, the device's stream that this one joined.
    stream: int | None = None
    #: How a send or a recv of NCCL's was posted. A group's batches run in turn, and so do the
    #: single messages between two ranks.
    posted: Posted | None = None
    #: It is a send that a virtual NCCL cannot buffer, and so completes only with its recv.
    is_unbuffered: bool = False
    #: The exception that was being handled, as in an `except` or a `finally` block.
    handling: str = ""
    #: Whether that exception is bound to leave the test.
    exception_escapes: bool = False
    #: It is made within a forward pass, or on a result that autograd has computed.
    is_on_activations: bool = False
    #: The caller may go on before the call has completed.
    is_async: bool = False
    #: If the user gets its `Work` and its result can be kept back, the `site_id` of its stack.
    async_site: str = ""

    @property
    def is_point_to_point(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def place(self) -> str:
        """The user's file and line, as a report shows them."""
        return short_place(self.site)
