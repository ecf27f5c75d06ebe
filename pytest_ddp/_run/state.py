"""The state of a group of ranks, and every way in which it can change.

state           the ranks                                   what may follow
READY           are sound                                   any request, and other tests
PAUSED          stand at a `@given` function                examples, then a `Resume`
PAUSED_BROKEN   do too, and the last example went wrong     mending, or abandoning the test
RETIRED         are sound, but unfit for another test       teardown
BROKEN          have failed, or lost their connections      teardown, with no diagnosis
INTERRUPTED     are in a step that nobody waits for         cutting it short
CLOSED          have been told to exit                      nothing
"""

from enum import Enum, auto


class Change(Enum):
    """Something that has happened to a group."""

    #: A rank failed, died or was cut off, or the ranks skipped and left calls open.
    REQUEST_BROKE = auto()
    #: Ctrl-C or pytest-timeout ended the controller's wait for a step.
    WAIT_INTERRUPTED = auto()
    PROPERTY_REACHED = auto()
    RESUMED = auto()
    #: After an example that went wrong, the ranks proved unharmed or have connected anew.
    MENDED = auto()
    #: A test left something behind that cannot be undone, or the pool has no room.
    FOUND_UNFIT = auto()
    DISMISSED = auto()


class GroupState(Enum):
    """See the table at the top of this module."""

    READY = auto()
    PAUSED = auto()
    PAUSED_BROKEN = auto()
    RETIRED = auto()
    BROKEN = auto()
    INTERRUPTED = auto()
    CLOSED = auto()

    @property
    def is_paused(self) -> bool:
        return self in (GroupState.PAUSED, GroupState.PAUSED_BROKEN)

    @property
    def is_connected(self) -> bool:
        """Whether the ranks' calls can be trusted to reach each other, and so be diagnosed."""
        return self in (GroupState.READY, GroupState.PAUSED, GroupState.RETIRED)

    def after(self, change: Change) -> "GroupState":
        """Return the state that follows. A change that cannot happen now is a bug of ours."""
        if change is Change.DISMISSED:
            return GroupState.CLOSED
        if change is Change.WAIT_INTERRUPTED and self is not GroupState.CLOSED:
            return GroupState.INTERRUPTED
        if change not in _TRANSITIONS[self]:
            raise RuntimeError(f"a group of ranks that is {self.name} cannot be {change.name}")
        return _TRANSITIONS[self][change]


_TRANSITIONS = {
    GroupState.READY: {
        Change.REQUEST_BROKE: GroupState.BROKEN,
        Change.PROPERTY_REACHED: GroupState.PAUSED,
        Change.FOUND_UNFIT: GroupState.RETIRED,
    },
    GroupState.PAUSED: {
        Change.REQUEST_BROKE: GroupState.PAUSED_BROKEN,
        Change.RESUMED: GroupState.READY,
    },
    GroupState.PAUSED_BROKEN: {
        Change.REQUEST_BROKE: GroupState.PAUSED_BROKEN,
        Change.MENDED: GroupState.PAUSED,
        Change.RESUMED: GroupState.BROKEN,
    },
    GroupState.RETIRED: {
        Change.REQUEST_BROKE: GroupState.BROKEN,
        Change.FOUND_UNFIT: GroupState.RETIRED,
    },
    GroupState.BROKEN: {
        Change.REQUEST_BROKE: GroupState.BROKEN,
        Change.FOUND_UNFIT: GroupState.BROKEN,
    },
    GroupState.INTERRUPTED: {Change.REQUEST_BROKE: GroupState.BROKEN},
    GroupState.CLOSED: {},
}
