"""Choices, and the questions that ask for them, as text that loses nothing."""

import json
import struct
from typing import Any

from pytest_ddp._compat.hypothesis import IntervalSet

_encode, _decode = json.JSONEncoder(separators=(",", ":")).encode, json.JSONDecoder().decode


def dumps(value: object) -> str:
    return _encode(_pack(value))


def loads(text: str) -> Any:
    return _unpack(_decode(text))


def _pack(value: Any) -> Any:
    """JSON alone would lose a NaN's bits, join surrogates, and refuse very long integers."""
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
