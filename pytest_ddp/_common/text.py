"""Small pieces of report text."""

import re
import signal
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def group_ranks(values: Mapping[int, K]) -> dict[K, list[int]]:
    """Map each distinct value to the ranks that have it, keeping the order of `values`."""
    grouped: dict[K, list[int]] = {}
    for rank, value in values.items():
        grouped.setdefault(value, []).append(rank)
    return grouped


def name_ranks(ranks: Iterable[int]) -> str:
    """Name some ranks, as in `rank 1` or `ranks 0, 2-4`."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    listed = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def label_lines(rank: int, text: str) -> str:
    """Begin each line of the text with `[rank N]`."""
    label = f"[rank {rank}] "
    return label + text.removesuffix("\n").replace("\n", "\n" + label) + "\n" if text else ""


def first_line(text: str, width: int = 300) -> str:
    """Return the first line of the text, cut to `width` characters."""
    line = text.strip().partition("\n")[0]
    return line if len(line) <= width else line[: width - 3] + "..."


def describe_exit(code: int) -> str:
    """Say why a process ended, from its exit code, which is negative for a signal."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    remarks = {"SIGSEGV": " (segmentation fault)", "SIGKILL": " (out of memory, or a kill)"}
    return f"died of {name}{remarks.get(name, '')}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay the rows out in aligned columns."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def abbreviate_list(items: Sequence[str], limit: int = 4) -> str:
    """Join the first `limit` items and count the rest, as in `a, b, c, d and 3 more`."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def distinct_numbers(one: float, other: float) -> tuple[str, str]:
    """Format two numbers with six digits, or with as many as it takes to tell them apart."""
    forms = ((f"{one:.{digits}g}", f"{other:.{digits}g}") for digits in range(6, 18))
    return next((form for form in forms if form[0] != form[1]), (repr(one), repr(other)))


def without_addresses(text: str) -> str:
    """Leave out the memory addresses, by which the reprs of equal objects differ."""
    return _ADDRESS.sub("", text)
