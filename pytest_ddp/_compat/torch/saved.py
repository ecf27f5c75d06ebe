"""Reading pickles, `torch.save` files and DCP folders, without running or importing what they name.

`torch.load(weights_only=True)` refuses a whole checkpoint for one `argparse.Namespace`. Here each
object becomes an inert record of its parts, and a tensor is read only when it is asked for.
"""

import io
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from torch import Tensor

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
}  # fmt: skip


class _Inert:
    """Stands for any object, and for the result of any call."""

    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "_Inert":
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Unpickler(pickle.Unpickler):
    """Imports nothing. `read` returns the bytes of a storage by its key."""

    read: Callable[[str], bytearray]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type(name, (_Inert,), {"__module__": module})

    def persistent_load(self, saved: Any) -> Any:
        return saved[1].__name__.removesuffix("Storage"), partial(self.read, saved[2])


def load(file: IO[bytes]) -> Any:
    """Return what a file holds, for `opened` to take apart. The file must stay open for that."""
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        if (found := _Unpickler(file).load()) == torch.serialization.MAGIC_NUMBER:
            raise ValueError("it has the format of torch before 1.6")
        return found
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    unpickler = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
    unpickler.read = lru_cache(1)(lambda key: bytearray(archive.read(f"{root}/data/{key}")))
    return unpickler.load()


def opened(value: Any) -> Any:
    """Turn a pickled object into a tensor, an array or a dict of its parts. Leave all else."""
    if not isinstance(value, _Inert):
        return value
    name, package, args = type(value).__name__, type(value).__module__.split(".")[0], value.args
    if package == "torch" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        (kind, read), offset, shape, strides = args[:4]
        dtype = getattr(torch, args[6].__name__ if name.endswith("3") else _STORAGES[kind])
        if not (data := read()):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(data, dtype=dtype).as_strided(shape, strides, offset)
    if package == "torch" and name.startswith("_rebuild_parameter"):
        return opened(args[0])
    if name == "_rebuild_from_type_v2" and getattr(args[1], "__name__", "") == "DTensor":
        states = args[3] if isinstance(args[3], tuple) else [args[3]]  # Its dict, and its slots.
        return opened(
            next(own["_local_tensor"] for own in states if "_local_tensor" in (own or ()))
        )
    if package == "torch" and name.startswith("_rebuild"):  # Such as a sparse tensor.
        return None
    if package == "numpy" and name == "scalar":
        return _array(args[1], args[0], ())
    if package == "numpy" and name == "_reconstruct":
        _, shape, dtype, is_fortran, data = value.state
        return _array(data, dtype, shape, "F" if is_fortran else "C")
    if package == "numpy" and name == "_frombuffer":
        return _array(*args[:4])
    state = value.state if isinstance(value.state, dict) else {"": value.state}
    return {**dict(enumerate(args)), **state, **value.items}


def _array(data: Any, dtype: _Inert, shape: tuple[int, ...], order: Any = "C") -> Any:
    if (kind := numpy.dtype(dtype.args[0])).kind not in "biufc":
        return None
    if isinstance(data, _Inert):  # Protocol 2 writes bytes as a call that encodes a text.
        data = data.args[0].encode("latin1") if data.args else b""
    return numpy.frombuffer(data, kind).reshape(shape, order=order)


def load_distributed(metadata: Path) -> dict[str, Callable[[], Any]]:
    """Return a function for each entry of a DCP folder, which reads it and joins its shards."""
    with metadata.open("rb") as file:
        places = load(file).state["storage_data"]
    parts = defaultdict(list)
    for index, place in places.items():
        parts[index.state["fqn"]].append((index.state.get("offset"), place.state))
    return {name: partial(_join, metadata.parent, own) for name, own in parts.items()}


def _join(folder: Path, parts: list[tuple[_Inert | None, dict[str, Any]]]) -> Any:
    pieces: list[tuple[tuple[int, ...], Tensor]] = []
    for offsets, place in parts:
        with (folder / Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            piece = opened(load(io.BytesIO(file.read(place["length"]))))
        if offsets is None or len(parts) == 1:
            return piece
        pieces.append((offsets.args[0], piece))
    boxes = [[slice(a, a + n) for a, n in zip(at, p.shape, strict=True)] for at, p in pieces]
    shape = [max(side.stop for side in sides) for sides in zip(*boxes, strict=True)]
    whole = pieces[0][1].new_zeros(shape)
    for box, (_, piece) in zip(boxes, pieces, strict=True):
        whole[tuple(box)] = piece
    return whole
