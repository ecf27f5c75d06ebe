"""Which tests a group of ranks has run, since one of them may be why a later one fails."""

from collections import deque

import pytest

_MOST_NAMED = 10


class GroupHistory:
    """The current test of some ranks, and the last few before it."""

    def __init__(self) -> None:
        #: The test that runs on them, or did so most recently.
        self.latest: pytest.Item | None = None
        self._earlier: deque[str] = deque(maxlen=_MOST_NAMED)
        self._count = 0

    def add(self, item: pytest.Item) -> None:
        if self.latest is not None and self.latest is not item:
            self._earlier.appendleft(self.latest.nodeid)
            self._count += 1
        self.latest = item

    def note(self) -> str:
        """Word the note for a failure of the latest test. It is empty if the ranks were new."""
        if not self._earlier:
            return ""
        more = self._count - len(self._earlier)
        names = ", ".join(self._earlier) + (f" and {more} more" if more else "")
        return (
            f"These ranks had run other tests, the latest first: {names}. If this test passes on "
            "its own, one of those left state behind; ddp(fresh=True) gives a test new ranks."
        )
