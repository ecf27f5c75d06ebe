"""This module notices the parts of a request that no resolver has read.

The server has no schema, so nothing else could tell that a resolver has overlooked an argument.
Whatever is left unread when an operation ends is recorded as unanswered.
"""

import json
from collections.abc import Iterator
from typing import Any


class Arguments:
    """The arguments of a field, or the entries of an input object, with a note of those read.

    An input object among the values, also one in a list, is an `Arguments` in its turn.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {name: _tracked(value) for name, value in values.items()}
        # The client relies on this one only to match a reply to its request, which HTTP does.
        self._read = {"clientMutationId"}

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values[name]

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def given(self, *names: str) -> dict[str, Any]:
        """Return the values of those of `names` that are not null."""
        return {name: value for name in names if (value := self.get(name)) is not None}

    def decoded(self, name: str) -> list["Arguments"]:
        """Parse a list of JSON texts, so that the entries of each are tracked too."""
        self._values[name] = [Arguments(json.loads(text)) for text in self[name]]
        return list(self._values[name])

    def accept(self, *names: str) -> None:
        """Count these as honoured, because no value of theirs could change an answer."""
        self._read.update(names)

    def decline(self, name: str) -> None:
        """Count an argument as not honoured, although it has been read."""
        self._read.discard(name)

    def ignored(self) -> Iterator[str]:
        """Yield the dotted name of each value that asks for something and has not been read."""
        for name, value in self._values.items():
            if name in self._read:
                yield from (f"{name}.{inner}" for inner in _ignored_within(value))
            elif value not in (None, "", []):
                yield name


def _tracked(value: Any) -> Any:
    if isinstance(value, list):
        return [_tracked(item) for item in value]
    return Arguments(value) if isinstance(value, dict) else value


def _ignored_within(value: Any) -> Iterator[str]:
    if isinstance(value, Arguments):
        yield from value.ignored()
    elif isinstance(value, list):
        for item in value:
            yield from _ignored_within(item)
