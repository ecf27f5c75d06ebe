"""What a rank records about its communication, and the journal that carries it.

The journal has one line per event:

    D7 {...}   call 7 is defined, or defined anew
    ?7         call 7 is about to be made; counts only if the rank dies right there
    7          call 7 was made
    W12, W*    the rank waits for its 12th call, or for one that it cannot tell
    R          the rank runs again
    T          the rank has ended its step, but threads of its own live on
    X          the rank joined another world, so the records no longer pair up
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]


#: The tensors that pass from one rank to another in a call.
Payload = tuple[Shape, ...]


class GroupId(NamedTuple):
    name: str
    #: Global ranks, in the order of their ranks in the group.
    members: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a collective, or of send or recv."""

    kind: str
    group: GroupId
    #: What goes to each member; one entry if all get the same, none if nothing is sent.
    gives: tuple[Payload, ...] = ()
    #: Likewise, what is expected from each member.
    takes: tuple[Payload, ...] = ()
    reduce_op: str = ""
    #: The global rank of the root, or of the other end of a send or recv. None for any source.
    peer: int | None = None
    tag: int = 0
    #: The user's file and line.
    place: str = ""
    #: What the user called, if not the collective itself.
    via: str = ""
    #: Made by a thread other than the test's.
    background: bool = False
    #: The exception that was on its way out, as in a `finally` block.
    handling: str = ""

    @property
    def is_point_to_point(self) -> bool:
        return self.kind in ("send", "recv")

    def to_json(self) -> str:
        return _encode(vars(self))

    @classmethod
    def from_json(cls, text: bytes) -> "Call":
        fields = _decode(text.decode())
        name, members = fields["group"]
        fields["group"] = GroupId(name, tuple(members))
        for side in ("gives", "takes"):
            fields[side] = tuple(map(_payload, fields[side]))
        return cls(**fields)


_encode, _decode = json.JSONEncoder().encode, json.JSONDecoder().decode


def _payload(shapes: list[Any]) -> Payload:
    return tuple(Shape(dtype, tuple(dims)) for dtype, dims in shapes)
