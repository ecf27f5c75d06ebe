"""One example's choices. The first rank to ask makes a choice, and the others are given it.

Choices, and the questions that ask for them, travel as text in an encoding of their own. Plain JSON
would lose a NaN's bits, join surrogate pairs, and refuse very long integers.
"""

import json
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_ddp._compat.hypothesis import Chooser, IntervalSet
from pytest_ddp._protocol.replies import ChoiceWanted, ExampleEnded
from pytest_ddp._protocol.requests import Choices

_DRAWS_DIFFER = (
    "this draw differs from the one that another rank made at the same point. All ranks share "
    "one example, so each must draw the same strategies in the same order; for a value per rank, "
    "draw a list on every rank and index it by ddp.rank"
)
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class ChoiceMaker:
    """The controller's end: it has the engine make each choice once, for all ranks."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._made: list[list[Any]] = []
        #: How the engine ended the example. It is raised once the ranks have finished.
        self._stop: BaseException | None = None

    def __len__(self) -> int:
        return len(self._made)

    def answer(self, draw: ChoiceWanted) -> Choices:
        """Return the choices from the asked position on, making a new one if none is there."""
        if draw.position == len(self._made) and self._stop is None:
            try:
                self._follow(draw.spans)
                value = self._chooser.choose(_unpack(_decode(draw.question)))
                self._made.append([_checksum(draw.question), _encode(_pack(value))])
            except KeyboardInterrupt:
                raise
            except BaseException as stop:
                self._stop = stop
        return Choices(self._made[draw.position :])

    def finish(self, reports: Iterable[ExampleEnded]) -> None:
        """Pass on to the engine what the ranks observed, or raise if it had ended the example."""
        if self._stop is not None:
            raise self._stop
        spans: list[int] = []
        for report in reports:
            self._chooser.observe(report.targets, report.events)
            spans = report.spans if report.position == len(self._made) else spans
        self._follow(spans)

    def _follow(self, spans: list[int]) -> None:
        for event in spans:
            self._chooser.span(event)


class ChoiceTaker:
    """A rank's end: it asks for choices, and checks that they answer its own questions."""

    def __init__(self, ask: Callable[[ChoiceWanted], Choices]) -> None:
        self._ask = ask
        self._ahead: deque[list[Any]] = deque()
        self.position = 0
        self.spans: list[int] = []

    def span(self, event: int) -> None:
        """Note that a span opens or closes, to be sent with the next question."""
        self.spans.append(event)

    def choose(self, question: dict[str, Any]) -> Any:
        """Return the next choice, or None if the example is over."""
        __tracebackhide__ = True
        text = _encode(_pack(question))
        if not self._ahead:
            self._ahead.extend(self._ask(ChoiceWanted(self.position, self.spans, text)).made)
        if not self._ahead:
            return None
        checksum, answer = self._ahead.popleft()
        if checksum != _checksum(text):
            pytest.fail(_DRAWS_DIFFER)
        self.position, self.spans = self.position + 1, []
        return _unpack(_decode(answer))


def _checksum(question: str) -> int:
    return zlib.crc32(question.encode())


def _pack(value: Any) -> Any:
    """Turn a value into JSON data.

    An int, a float, a str or bytes becomes a string whose first letter gives the type. A dict
    becomes a list of pairs, so that a JSON object always stands for an `IntervalSet`.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return f"i{value:x}"
    if isinstance(value, float):
        return "f" + struct.pack("!d", value).hex()
    if isinstance(value, str):
        return "s" + value.encode("utf-8", "surrogatepass").decode("latin-1")
    if isinstance(value, bytes):
        return "b" + value.hex()
    if isinstance(value, IntervalSet):
        return {"intervals": value.intervals}
    return [[_pack(key), _pack(entry)] for key, entry in value.items()]


def _unpack(packed: Any) -> Any:
    """Return the value that `_pack` was given."""
    if isinstance(packed, dict):
        return IntervalSet(packed["intervals"])
    if isinstance(packed, list):
        return {_unpack(key): _unpack(entry) for key, entry in packed}
    if not isinstance(packed, str):
        return packed
    kind, text = packed[0], packed[1:]
    if kind == "i":
        return int(text, 16)
    if kind == "s":
        return text.encode("latin-1").decode("utf-8", "surrogatepass")
    data = bytes.fromhex(text)
    return data if kind == "b" else struct.unpack("!d", data)[0]
