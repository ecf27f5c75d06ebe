"""This module stores the lines of one streamed file, such as a run's history.

Outside shared mode, W&B addresses a line by its offset alone. Two clients that open one run both
count from the same offset, so each overwrites the other's lines (wandb/wandb#10349). In shared
mode, each client has an id and offsets of its own, and the lines are kept in order of arrival.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Writer:
    """A client that streams to a run."""

    #: None if the client is not in a rank.
    rank: int | None
    #: The id that the client sends in shared mode. It is empty in any other mode.
    client_id: str = ""


@dataclass(frozen=True)
class Line:
    """One line, and the rank that sent it."""

    text: str
    rank: int | None


class Lines:
    """Holds the lines of a file by their addresses. A retry therefore adds nothing."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], Line] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def put(self, writer: Writer, offset: int, text: str) -> Line | None:
        """Store a line, and return the one that was at its address before."""
        address = writer.client_id, offset
        previous = self._lines.get(address)
        self._lines[address] = Line(text, writer.rank)
        return previous

    def replace_all(self, lines: list[Line]) -> None:
        """Make these the only lines, at offsets from 0."""
        self._lines = {("", offset): line for offset, line in enumerate(lines)}

    def ordered(self) -> list[Line]:
        """Return the lines by offset or, if any came in shared mode, in order of arrival."""
        if any(client_id for client_id, _ in self._lines):
            return list(self._lines.values())
        return [self._lines[address] for address in sorted(self._lines)]

    def texts(self) -> list[str]:
        return [line.text for line in self.ordered()]
