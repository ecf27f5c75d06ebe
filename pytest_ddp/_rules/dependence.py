"""Which changes to files can matter to a resume, as far as the resumes so far have shown.

Between two such changes a kill leaves the same state in all that a resume depends on, so one kill
stands for them all (Pillai and others, "All file systems are not created equal", OSDI 2014). Files
are known by their names without numbers, since each save of a loop has other ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from pytest_ddp._rules.races import name_pattern
from pytest_ddp.trace import Trace
from pytest_ddp.trace.events import FileAccessed

#: Parts of the paths of logs that are not text, and of caches.
_LOGS_AND_CACHES = ("tfevents", ".wandb", "/wandb/", "/__pycache__/")
#: The digest of each file that a job has left, by the label of its disk and by its path. The oldest
#: file comes first.
FileState = Mapping[tuple[str, str], str]
#: For a symbolic link, this and its target stand in the digest's place.
LINK = "a link to "


def is_log_or_cache(path: str) -> bool:
    return any(part in f"{path}/" for part in _LOGS_AND_CACHES)


class Dependence:
    """The files that resumed runs have read, looked for and listed."""

    def __init__(self, outputs: Iterable[str]) -> None:
        """The `outputs` count from the start, since a resume must end with them."""
        self._outputs = set(map(name_pattern, outputs))
        self._seen: defaultdict[str, set[str]] = defaultdict(set)

    def learn_from(self, resumed: Trace) -> None:
        for access in (own for rank in resumed.ranks for own in rank.events_of(FileAccessed)):
            self._seen[access.kind].add(name_pattern(access.path))
            # What it has found in that file lives on under the new name.
            if access.kind == "rename" and name_pattern(access.source) in self._seen["append"]:
                self._seen["read"].add(name_pattern(access.source))

    def includes(self, change: FileAccessed) -> bool:
        """Say whether a resume could tell the state before this change from the one after it."""
        name, folder = map(name_pattern, (change.path, str(PurePath(change.path).parent)))
        if name in self._seen["read"]:
            return True
        if is_log_or_cache(change.path):
            return False
        # A checkpoint that is a folder has one name for all its files.
        if not self._outputs.isdisjoint((name, folder)):
            return True
        if change.kind in ("create", "mkdir") or (change.kind == "append" and not change.existed):
            return name in self._seen["look"] or folder in self._seen["list"]
        return change.kind not in ("write", "append")

    def can_tell_apart(self, one: FileState, other: FileState) -> bool:
        """Say whether a resume could go otherwise on the one set of files than on the other."""
        for key in (key for key in one.keys() | other.keys() if one.get(key) != other.get(key)):
            path = key[1]
            name, folder = map(name_pattern, (path, str(PurePath(path).parent)))
            if name in self._seen["read"]:
                return True
            if is_log_or_cache(path):
                continue
            # An access is recorded by where its links lead, and a look may be at a file's size.
            is_link = any(state.get(key, "").startswith(LINK) for state in (one, other))
            if (
                is_link
                or name in self._seen["look"]
                or not self._outputs.isdisjoint((name, folder))
            ):
                return True
            is_used = any(name in names for names in self._seen.values())
            if (is_used or folder in self._seen["list"]) and (key in one) != (key in other):
                return True
        # A job may take the newest of the files that it looks at.
        return self._looked_at(one) != self._looked_at(other)

    def _looked_at(self, files: FileState) -> list[tuple[str, str]]:
        kept = (key for key in files if not is_log_or_cache(key[1]))
        return [key for key in kept if name_pattern(key[1]) in self._seen["look"]]
