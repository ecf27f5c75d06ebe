"""Pickling closures for another process of the same interpreter, on the same machine."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, but code keeps the name of its file."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file name, which tracebacks and coverage need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def dumps(obj: object) -> bytes:
    """Pickle an object, closures and lambdas included."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(obj)
    return buffer.getvalue()
