"""Whether one rank alone writes to a place."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._compat.file_writes import noting_writes
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_single_writer"
_GATE = "write on global rank 0 only (dist.get_rank() == 0), and let the others wait at a barrier"
_NOBODY = LikelyCause(
    "no rank passed the condition for writing, or the files went elsewhere",
    "check the path, and let global rank 0 write",
)
_UNSEEN = LikelyCause(
    "native code or another process wrote it. The check sees Python's own file calls, "
    "torch.save and safetensors",
    "write through an open() file",
)


@contextmanager
def assert_single_writer(
    path: str | os.PathLike[str], *, per_file: bool = False, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Fail unless exactly one rank wrote to this file, or into this folder, within the block.

    Every rank must enter it. With `per_file`, each file may have another writer, as in a sharded
    checkpoint. Renaming counts as writing; making a folder, removing a file and locking do not.
    """
    __tracebackhide__ = True
    root = Path(os.path.realpath(path))
    before, already_open = _common_stamps(root, group), _open_for_writing()
    with noting_writes() as written:
        yield
    changed = {name for name, _ in _common_stamps(root, group).items() - before.items()}
    own = _names(written, root) | (_names(already_open, root) & changed)
    gathered = Peers.of(_CHECK, group).gather((own, changed, os.environ.get("LOCAL_RANK")))
    writers: dict[str, list[int]] = {}
    for rank, (names, _, _) in gathered.items():
        for name in sorted(names):
            writers.setdefault(name, []).append(rank)
    shared = [name for name, ranks in writers.items() if len(ranks) > 1]
    ranks = writers[shared[0]] if shared else sorted({r for rs in writers.values() for r in rs})
    if shared or (len(ranks) > 1 and not per_file):
        listed = abbreviate_list(
            [f"{_shown(n, root)} by {name_ranks(writers[n])}" for n in shared or writers]
        )
        cause = _cause(ranks, {rank: found[2] for rank, found in gathered.items()}, bool(shared))
        raise failure(f"{name_ranks(ranks)} wrote to {root}: {listed}", cause)
    unseen = sorted(
        name
        for name in set().union(*(found[1] for found in gathered.values()))
        if not any(Path(name).is_relative_to(known) for known in writers)
    )
    if unseen:
        raise failure(f"cannot tell which rank wrote {abbreviate_list(unseen)} in {root}", _UNSEEN)
    if not writers:
        raise failure(f"no rank wrote to {root}", _NOBODY)


def _cause(ranks: list[int], local_ranks: dict[int, str | None], same_file: bool) -> LikelyCause:
    firsts = [rank for rank, local in local_ranks.items() if local == "0"]
    if ranks == firsts:
        return LikelyCause("each is local rank 0 of its node, so every node writes", _GATE)
    if same_file:
        return LikelyCause("several ranks write one file at once, which can corrupt it", _GATE)
    return LikelyCause(
        "they write different files", f"{_GATE}; if that is meant, pass per_file=True"
    )


def _shown(name: str, root: Path) -> str:
    return name.removeprefix(os.path.join(root.name, ""))


def _names(paths: Iterable[str], root: Path) -> set[str]:
    inside = (Path(path) for path in paths if not path.endswith(".lock"))
    return {str(path.relative_to(root.parent)) for path in inside if path.is_relative_to(root)}


def _open_for_writing() -> list[str]:
    return [
        file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") != "r"
    ]


def _common_stamps(root: Path, group: dist.ProcessGroup | None) -> dict[str, tuple[int, int, int]]:
    """Taken while no rank writes. The code in the block may be what makes the process group."""
    __tracebackhide__ = True
    meet = Peers.of(_CHECK, group).gather if dist.is_initialized() else bool
    meet(None)
    found = {}
    files = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]
    for name in _names([str(root)] if root.is_file() else files, root):
        with suppress(OSError):
            status = (root.parent / name).lstat()
            found[name] = status.st_ino, status.st_size, status.st_mtime_ns
    meet(None)
    return found
