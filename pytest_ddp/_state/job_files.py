"""Reading the tensors and numbers in the files that a run has left, and pairing two runs' files.

Tensors are copied to a store, one at a time, so they outlast the run's folder. Texts, flags and the
states of random generators are left out. No code that a file names is run.
"""

import csv
import errno
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from pytest_ddp._common.errors import summarize
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import saved
from pytest_ddp._state.object_contents import join_names
from pytest_ddp._state.store import StoredTensor, TensorStore

#: By their paths inside a file, as in `model.head.bias` or `log_history[3].loss`.
FileValues = dict[str, StoredTensor | int | float]
_Leaves = Iterator[tuple[str, Any]]
#: Limits on what is held in memory: the bytes of a text file, and the values of any file.
_LARGEST_TEXT, _MOST_VALUES = 1 << 25, 200_000
_SAFETENSORS = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64",
    "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
#: The bytes in the state of torch's generator on the CPU, and on a GPU.
_GENERATOR_SIZES = (5056,), (16,)
_DECIMAL = re.compile(r" *-?\d+\.\d+(e[-+]?\d+)?")


class JobFiles:
    """The values in the files below some folders. They last until `close`."""

    def __init__(self, folders: Iterable[Path], scratch: Path | None = None) -> None:
        """The copies are kept in `scratch`, in a file with no name."""
        self._store = TensorStore(scratch)
        #: By the file's path from its folder. A DCP folder counts as one file.
        self.values: dict[str, FileValues] = {}
        #: Why each file of a known format could not be read.
        self.unread: dict[str, str] = {}
        #: Of all files, also those with no values.
        self.paths: set[str] = set()
        for folder in folders:
            for path in _files_below(folder):
                shown = path.parent if path.name == ".metadata" else path
                name = shown.relative_to(folder).as_posix()
                while name in self.values:
                    name = f"./{name}"
                self.paths.add(name)
                try:
                    if values := self._read(path):
                        self.values[name] = values
                except Exception as error:  # A torn or foreign file can make a parser raise any.
                    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                        raise
                    self.unread[name] = summarize(error)

    def close(self) -> None:
        self._store.close()

    def _read(self, path: Path) -> FileValues:
        values: FileValues = {}
        for name, leaf in _leaves_of_file(path):
            if isinstance(leaf, Tensor):
                values[name] = self._store.add(leaf) if leaf.ndim else leaf.item()
            else:
                values[name] = leaf
            if len(values) > _MOST_VALUES:
                raise ValueError(f"it has over {_MOST_VALUES:,} values")
        return values


def family(name: str) -> str:
    """Return what is left of a path without its numbers, such as a step, a rank or the time."""
    return re.sub(r"\d+", "#", name)


def pair_files(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Map each of our paths to its partner in another run, if it has one.

    Equal paths come first. The others may hold a time or a run's id: they are paired in their
    order, if as many on each side are alike.
    """
    left, right, pairs = set(ours), set(theirs), dict[str, str]()
    likenesses: list[Callable[[str], object]] = [
        str,
        family,
        lambda name: (name.count("/"), Path(name).name),
        lambda name: (name.count("/"), family(Path(name).name)),
        lambda name: (Path(name).parent, re.sub(r"[^\W_]{6,}", "#", Path(name).stem), name[-3:]),
    ]
    for likeness in likenesses:
        groups: defaultdict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate((left, right)):
            for name in sorted(names, key=_in_natural_order):
                groups[likeness(name)][side].append(name)
        for own, other in groups.values():
            if len(own) == len(other):
                pairs.update(zip(own, other, strict=True))
        left, right = left - pairs.keys(), right - set(pairs.values())
    return {name: pairs[name] for name in sorted(pairs, key=_in_natural_order)}


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _files_below(folder: Path) -> Iterator[Path]:
    """Leave out links, and the folders in which W&B's client keeps its own copy of a run."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        if any(name.endswith(".wandb") for name in names):
            folders.clear()
            continue
        paths = (Path(parent, name) for name in sorted(names) if not name.endswith(".distcp"))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _leaves_of_file(path: Path) -> _Leaves:
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(0)
        if path.name == ".metadata":
            yield from _leaves(saved.load_distributed(path))
        elif path.suffix == ".safetensors":
            yield from _leaves(_safetensors(path))
        elif path.suffix == ".npy":
            yield from _leaves(numpy.load(path, mmap_mode="r", allow_pickle=False))
        elif path.suffix == ".npz":
            with numpy.load(file, allow_pickle=False) as arrays:
                yield from _leaves(arrays)
        elif re.match(rb"\x80[\x02-\x05]", start) or (start[:2] == b"PK" and _is_torchs(path)):
            yield from _leaves(saved.load(file))
        elif parse := _PARSERS.get(path.suffix) or (_json if start[:2] == b'{"' else None):
            if path.stat().st_size > _LARGEST_TEXT:
                raise ValueError(f"it has over {_LARGEST_TEXT >> 20} MiB of text")
            yield from _leaves(parse(file.read().decode()))
        elif path.suffix == ".txt" and path.stat().st_size <= _LARGEST_TEXT:
            yield from _leaves(_plain_table(file.read().decode(errors="replace")))


def _is_torchs(path: Path) -> bool:
    with path.open("rb") as file:
        return b"/data.pkl" in file.read(512)


def _leaves(value: Any, name: str = "", enclosing: tuple[int, ...] = ()) -> _Leaves:
    if id(value) in enclosing:
        return
    enclosing = (*enclosing, id(value))
    value = value() if isinstance(value, partial) else saved.opened(value)
    if isinstance(value, str) and _DECIMAL.fullmatch(value):  # As f"{loss:.4f}" makes.
        value = float(value)
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(numpy.array(value))
    if _is_generator_state(value):
        return
    if isinstance(value, Tensor) or type(value) in (int, float):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, str | int | float):
                path = join_names(name, key) if isinstance(key, str) else f"{name}[{key}]"
                yield from _leaves(child, path.removesuffix("."), enclosing)


def _is_generator_state(value: Any) -> bool:
    """Know the states of torch, of NumPy in its two forms, and of Python, by their layouts."""
    if isinstance(value, Tensor):
        return value.dtype == torch.uint8 and tuple(value.shape) in _GENERATOR_SIZES
    if isinstance(value, list | tuple) and len(value) in (3, 5):
        is_pythons = isinstance(value[1], list | tuple) and len(value[1]) == 625
        return is_pythons or (isinstance(value[0], str) and value[0] == "MT19937")
    return isinstance(value, dict) and "bit_generator" in value


def _safetensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header, found = json.loads(file.read(min(length, _LARGEST_TEXT))), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if end > path.stat().st_size:
            raise EOFError(f"it ends before {name} does")
        dtype = getattr(torch, _SAFETENSORS[entry["dtype"]])
        stored = StoredTensor(torch.Size(entry["shape"]), dtype, str(path), start)
        found[name] = partial(stored.load)
    return dict(found)


def _json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return _json_lines(text)


def _json_lines(text: str) -> Any:
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def _table(text: str, delimiter: str = ",") -> Any:
    rows = [_numbers(row) for row in csv.reader(text.splitlines(), delimiter=delimiter) if row]
    if not rows or not all(isinstance(cell, str) for cell in rows[0]):
        return rows
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]


def _plain_table(text: str) -> Any:
    """Read what `numpy.savetxt` writes. A text with words, or with no fractions, is left out."""
    lines = (line.replace(",", " ").split() for line in text.splitlines())
    rows = [_numbers(cells) for cells in lines if cells and not cells[0].startswith("#")]
    kinds = {type(cell) for row in rows for cell in row}
    return rows if float in kinds and str not in kinds else []


def _yaml(text: str) -> Any:
    import yaml  # The job has it, if it has written such a file.

    return _numbers(yaml.load(text, yaml.BaseLoader))  # That loader makes only texts, for any tag.


def _numbers(value: Any) -> Any:
    """Convert each text in some lists and dicts that spells a number."""
    if isinstance(value, dict):
        return {key: _numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_numbers, value))
    for kind in (int, float) if value and "_" not in value else ():
        with suppress(ValueError):
            return kind(value)
    return value


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".csv": _table,
    ".tsv": partial(_table, delimiter="\t"),
    ".yaml": _yaml,
    ".yml": _yaml,
}
