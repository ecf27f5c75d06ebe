"""This module encodes Hypothesis's choices, and the requests for them, as text without loss.

Plain JSON would lose a NaN's bits, join surrogate pairs, and refuse very long integers.
"""

import json
import struct
from typing import Any

from pytest_ddp._compat.hypothesis import IntervalSet

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


def dumps(value: object) -> str:
    return _encode(_pack(value))


def loads(text: str) -> Any:
    return _unpack(_decode(text))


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
