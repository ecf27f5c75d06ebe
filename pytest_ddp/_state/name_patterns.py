"""The patterns that a check's `ignore=` argument takes, such as "head.*"."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from pytest_ddp._state.state_entries import StateEntry


def as_patterns(ignore: str | Iterable[str]) -> tuple[str, ...]:
    """Turn one pattern, or any iterable of patterns, into a tuple."""
    return (ignore,) if isinstance(ignore, str) else tuple(ignore)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Tell whether `name` matches any of the patterns, whose wildcards are `*` and `?`."""
    # Names such as "loss[1]" have brackets, which fnmatch would take for a set of characters.
    return any(fnmatchcase(name, pattern.replace("[", "[[]")) for pattern in patterns)


def without_ignored(entries: Iterable[StateEntry], ignore: str | Iterable[str]) -> list[StateEntry]:
    """Return the entries whose names match none of the patterns."""
    patterns = as_patterns(ignore)
    return [entry for entry in entries if not matches_any(entry.name, patterns)]
