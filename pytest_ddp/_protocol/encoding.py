"""The base of all messages, and their form on the wire.

A message is a frozen dataclass, sent as JSON. One field named `payload` may hold bytes, which
travel beside the JSON.
"""

from json import JSONDecoder, JSONEncoder
from typing import Any, ClassVar


class Message:
    """Base of everything that one process says to another."""

    #: Every subclass that this process has imported, by name.
    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


def encode(message: Message) -> tuple[bytes, bytes]:
    """Return the message's JSON and its payload."""
    return to_json(message).encode(), getattr(message, "payload", b"")


def decode(header: bytes, payload: bytes = b"") -> Message:
    """Undo `encode`."""
    message: Message = from_json(header.decode())
    if payload:
        object.__setattr__(message, "payload", payload)
    return message


def _flatten(value: object) -> object:
    """Turn what JSON has no form for into a dictionary if it is a message, or else into text."""
    if not isinstance(value, Message):
        return str(value)
    fields = {**vars(value), "__message__": type(value).__name__}
    fields.pop("payload", None)
    return fields


def _revive(fields: dict[str, Any]) -> object:
    kind = fields.pop("__message__", None)
    return fields if kind is None else Message.kinds[kind](**fields)


# Bound once, since a test may have patched the json module while its phases are reported.
to_json = JSONEncoder(default=_flatten, separators=(",", ":"), skipkeys=True).encode
from_json = JSONDecoder(object_hook=_revive).decode
