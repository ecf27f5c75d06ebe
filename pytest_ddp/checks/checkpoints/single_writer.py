"""`assert_single_writer` checks that only one rank writes to a file or into a folder.

Each rank records its own writes. The files' metadata before and after the block also shows which
files changed, so a write that no rank recorded is noticed too.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist

from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._common.unpatched import mocks_lifted, os
from pytest_ddp.checks.checkpoints.file_changes import recording_writes
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_single_writer"
_USE_RANK_0 = (
    "write on global rank 0 only (dist.get_rank() == 0), and let the others wait at a barrier"
)
_NO_WRITER = LikelyCause(
    "no rank passed the condition for writing, or the files went elsewhere",
    "check the path, and let global rank 0 write",
)
_UNKNOWN_WRITER = LikelyCause(
    "native code or another process changed it. The check sees Python's own file calls, "
    "torch.save and safetensors",
    "open the file with Python's open(), and write through that file object",
)


class _RankWrites(NamedTuple):
    """What one rank saw during the block. Files are named as by `_names_under`."""

    #: The files that this rank wrote.
    written: set[str]
    #: The files and folders that it tried to remove.
    removed: set[str]
    #: The files whose metadata changed, whoever wrote them.
    changed: set[str]
    local_rank: str | None


@contextmanager
def assert_single_writer(
    path: str | PathLike[str], *, per_file: bool = False, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Fail unless exactly one rank wrote to this file, or into this folder, within the block.

    Every rank must enter it. With `per_file`, each file may have another writer, as in a sharded
    checkpoint. Renaming and deleting count as writing; making a folder and locking do not.
    """
    __tracebackhide__ = True
    root = Path(os.path.realpath(path))
    before, already_open = _metadata_between_barriers(root, group), _files_open_for_writing()
    with recording_writes() as recorded:
        yield
    after = _metadata_between_barriers(root, group)
    changed = {name for name in {*before, *after} if after.get(name) != before.get(name)}
    # Writing to a file that was opened earlier is not recorded, so a change to it counts.
    written = _names_under(root, recorded.written) | (_names_under(root, already_open) & changed)
    removed = _names_under(root, recorded.removed)
    peers = Peers.of(_CHECK, group)
    by_rank = peers.gather(_RankWrites(written, removed, changed, os.environ.get("LOCAL_RANK")))
    _judge(root, _with_removals(by_rank, existing=before), per_file=per_file)
    if peers.size == 1:
        world_size.nothing_compared(
            f"{_CHECK} could not have found a second writer, since there is only one rank",
            "pass a group= of all the ranks that could write",
        )


def _with_removals(
    by_rank: Mapping[int, _RankWrites], existing: Iterable[str]
) -> dict[int, _RankWrites]:
    """Count a rank's removal as a write to each file that it covers.

    An attempt counts too, since which rank comes first is chance. One that had nothing to remove at
    any time does not.
    """
    files = set(existing).union(*(writes.written for writes in by_rank.values()))
    return {
        rank: writes._replace(
            written=writes.written | {name for name in files if _is_covered(name, writes.removed)}
        )
        for rank, writes in by_rank.items()
    }


def _is_covered(name: str, paths: Collection[str]) -> bool:
    """Say whether `paths` has this file, or a folder that holds it."""
    return name in paths or any(str(folder) in paths for folder in Path(name).parents)


def _judge(root: Path, by_rank: Mapping[int, _RankWrites], *, per_file: bool) -> None:
    """Fail if there were several writers, an unknown one, or none."""
    __tracebackhide__ = True
    writers: dict[str, list[int]] = {}
    for rank, writes in by_rank.items():
        for name in sorted(writes.written):
            writers.setdefault(name, []).append(rank)
    contested = [name for name, ranks in writers.items() if len(ranks) > 1]
    if contested:
        ranks = writers[contested[0]]
    else:
        ranks = sorted(rank for rank, writes in by_rank.items() if writes.written)
    if contested or (len(ranks) > 1 and not per_file):
        files = [f"{_within(root, n)} by {name_ranks(writers[n])}" for n in contested or writers]
        if removers := [rank for rank in ranks if by_rank[rank].removed]:
            files[0] += f" (deleting counts, and {name_ranks(removers)} deleted)"
        cause = _explain_several_writers(ranks, by_rank, same_file=bool(contested))
        raise failure(f"{name_ranks(ranks)} wrote to {root}: {abbreviate_list(files)}", cause)
    changed = set().union(*(writes.changed for writes in by_rank.values()))
    # A file is also accounted for if a rank renamed a folder that contains it.
    known = {*writers, *filter(None, map(_wandb_run_folder, writers))}
    unexplained = [name for name in sorted(changed) if not _is_covered(name, known)]
    if unexplained:
        listed = abbreviate_list(unexplained)
        raise failure(f"cannot tell which rank wrote {listed} in {root}", _UNKNOWN_WRITER)
    if not writers:
        raise failure(f"no rank wrote to {root}", _NO_WRITER)


def _wandb_run_folder(name: str) -> str | None:
    """Return the W&B run folder that holds a file, if one does.

    The rank that writes there has a service process of its own, which writes the rest of it.
    """
    for folder in Path(name).parents:
        if folder.parent.name == "wandb" and folder.name.startswith(("run-", "offline-run-")):
            return str(folder)
    return None


def _explain_several_writers(
    ranks: list[int], by_rank: Mapping[int, _RankWrites], *, same_file: bool
) -> LikelyCause:
    if ranks == [rank for rank, writes in by_rank.items() if writes.local_rank == "0"]:
        return LikelyCause("each is local rank 0 of its node, so every node writes", _USE_RANK_0)
    if same_file:
        text = "several ranks write one file at once, which can corrupt it"
        return LikelyCause(text, _USE_RANK_0)
    remedy = f"{_USE_RANK_0}; if that is meant, pass per_file=True"
    return LikelyCause("they write different files", remedy)


def _names_under(root: Path, paths: Iterable[str]) -> set[str]:
    """Keep the paths at or under `root`, except lock files, and make them start at its name.

    A folder around `root` that is renamed or removed stands for `root`.
    """
    candidates = (Path(path) for path in paths if not path.endswith(".lock"))
    inside = (root if root.is_relative_to(path) else path for path in candidates)
    return {str(path.relative_to(root.parent)) for path in inside if path.is_relative_to(root)}


def _within(root: Path, name: str) -> str:
    """Shorten a name from `_names_under` to the part inside the folder `root`."""
    return name.removeprefix(os.path.join(root.name, ""))


def _files_open_for_writing() -> list[str]:
    return [
        file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") != "r"
    ]


@mocks_lifted()
def _metadata_between_barriers(
    root: Path, group: dist.ProcessGroup | None
) -> dict[str, tuple[int, int, int]]:
    """Return each file's inode, size and modification time, read while no rank is writing."""
    __tracebackhide__ = True
    _barrier_if_initialized(group)
    metadata = {}
    files = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]
    for name in _names_under(root, [str(root)] if root.is_file() else files):
        with suppress(OSError):
            status = (root.parent / name).lstat()
            metadata[name] = status.st_ino, status.st_size, status.st_mtime_ns
    _barrier_if_initialized(group)
    return metadata


def _barrier_if_initialized(group: dist.ProcessGroup | None) -> None:
    """Wait for all ranks, if there is a process group yet: the block may be what creates it."""
    __tracebackhide__ = True
    if dist.is_initialized():
        Peers.of(_CHECK, group).barrier()
