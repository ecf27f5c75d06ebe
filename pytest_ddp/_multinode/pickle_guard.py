"""Keeping pickles from a rank that runs under an agent.

The agent checks, and not the rank, because process 0 chooses a rank's variables and all else by
which the rank could tell that it is under an agent.
"""

from pytest_ddp._protocol.channel import FRAME_SIZES


class PickleRefused(Exception):
    """Process 0 has sent a pickle to an agent's rank, which pytest-ddp never does."""


class PickleGuard:
    """Follows the frames on their way to one socket of a rank, and refuses any with a payload.

    A payload is the only place for a pickle, and no request to an agent's rank has one.
    """

    def __init__(self) -> None:
        #: What has come so far of the sizes with which the next frame begins.
        self._sizes = b""
        #: How many bytes of the current frame's JSON are still to come.
        self._json_left = 0

    def check(self, data: bytes) -> None:
        """Take the next bytes, and raise before the first byte of a payload would be passed on."""
        position = 0
        while position < len(data):
            if self._json_left:
                count = min(self._json_left, len(data) - position)
                self._json_left -= count
            else:
                count = FRAME_SIZES.size - len(self._sizes)
                self._add_to_sizes(data[position : position + count])
            position += count

    def _add_to_sizes(self, piece: bytes) -> None:
        self._sizes += piece
        if len(self._sizes) < FRAME_SIZES.size:
            return
        (self._json_left, payload_size), self._sizes = FRAME_SIZES.unpack(self._sizes), b""
        if payload_size:
            raise PickleRefused(
                f"its rank was sent {payload_size} bytes of pickled code, which it refuses. "
                "pytest-ddp sends none between processes, so a stranger may have posed as "
                "process 0; export a secret PYTEST_DDP_SECRET to all processes"
            )
