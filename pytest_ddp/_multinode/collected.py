"""Comparing what two processes of a launch have collected."""

from collections.abc import Mapping, Sequence

#: By file: a digest of its text, then the names of its tests.
Collected = Mapping[str, Sequence[str]]
_MOST_SHOWN = 5


def differences(first: Collected, other: Collected, *, narrowed: bool) -> list[str]:
    """List how `other` differs. If `first` was `narrowed`, as by --lf, `other` may have more."""
    ours, theirs = ({name for file in c.values() for name in file[1:]} for c in (first, other))
    lines = [f"lacks {name}" for name in sorted(ours - theirs)]
    lines += [] if narrowed else [f"also has {name}" for name in sorted(theirs - ours)]
    lines += [
        f"has a different version of {f}"
        for f in first
        if f in other and first[f][0] != other[f][0]
    ]
    if len(lines) > _MOST_SHOWN:
        return [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
    return lines
