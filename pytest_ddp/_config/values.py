"""Reading the value of one setting, and saying what is wrong with a bad one.

Each function takes the `source`, by which an error names the setting, and then the value.
"""

import difflib
import math
import re
import string
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pytest_ddp._common.arguments import Fault
from pytest_ddp._protocol import watch
from pytest_ddp._protocol.watch import Order
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Rule, codes

BACKENDS = ("auto", "gloo", "nccl")
_DEVICE_BACKENDS = ("cpu:gloo", "cuda:gloo", "cuda:nccl")
_OTHER_SPELLINGS = {"gpu": "cuda"}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
T = TypeVar("T")


class SettingError(ValueError):
    """A setting that cannot be used. The message has the problem, the value and a remedy."""


def world_sizes(source: str, text: str) -> tuple[int, ...]:
    """Read a list of world sizes from an option's text."""
    return each(source, [number(word, int) for word in _split(text)], count)


def backends(source: str, text: str) -> tuple[str, ...]:
    """Read a list of backends, in which the parts that name a device make one together."""
    words = _split(text)
    compound = ",".join(word for word in words if ":" in word)
    return each(source, [compound if ":" in word else word for word in words], backend)


def backend(source: str, value: object) -> str:
    """Read a backend, or one for each type of device, as in torch's `cpu:gloo,cuda:nccl`."""
    if not (isinstance(value, str) and ":" in value):
        return one_of(source, value, BACKENDS)
    parts = sorted(part.strip() for part in value.lower().split(","))
    devices = {part.partition(":")[0] for part in parts}
    if not set(parts) <= set(_DEVICE_BACKENDS) or len(devices) < len(parts):
        raise SettingError(
            f"{source} must give each device one backend, out of {', '.join(_DEVICE_BACKENDS)}; "
            f"got {value!r}"
        )
    return ",".join(parts)


def count(source: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SettingError(f"{source} must be a whole number of at least 1, got {value!r}")
    return value


def node_count(source: str, value: object) -> int:
    if isinstance(value, list | tuple):
        raise SettingError(
            f"{source} must be one number, got {value!r}; to say how many ranks each node has, "
            "add env=RankEnvironment('torchrun', [3, 1])"
        )
    return count(source, value)


def rank(source: str, value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise SettingError(f"{source} must be the number of a rank, from 0, got {str(value)!r}")
    return value


def order(source: str, code: str) -> Order:
    if (found := watch.parse_order(code)) is None:
        raise SettingError(
            f"{source} must be the code of an order, got {code!r}; copy it from the last line of "
            "the report on a race"
        )
    return found


def require_within_limit(source: str, size: int, limit: int) -> None:
    if size > limit:
        raise SettingError(
            f"{source} is {size}, past the limit of {limit} ranks; if this machine can take "
            f"that many processes, pass --ddp-max-world-size={size}"
        )


def seconds(source: str, value: object) -> float:
    """Read a time above zero: a number of seconds, or a text such as `30s`, `2m` or `1h`."""
    read = _as_seconds(value)
    if read is None or not 0 < read < math.inf:
        raise SettingError(f"{source} must be a number of seconds above 0, got {value!r}")
    return read


def time_limit(source: str, value: object) -> float:
    """Read a time as `seconds` does. Zero turns the limit off, as it does for pytest-timeout."""
    read = _as_seconds(value)
    if read is None or not 0 <= read < math.inf:
        raise SettingError(
            f"{source} must be a number of seconds, or 0 for no limit, got {value!r}"
        )
    return read or math.inf


def _as_seconds(value: object) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower()
        amount = text.rstrip(string.ascii_lowercase)
        factor, read = _SECONDS_PER_UNIT.get(text[len(amount) :] or "s"), number(amount, float)
        return None if factor is None or isinstance(read, str) else read * factor
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def one_of(source: str, value: object, allowed: tuple[str, ...]) -> str:
    """Return the allowed word that `value` spells, in any letter case."""
    word = value.strip().lower() if isinstance(value, str) else ""
    word = _OTHER_SPELLINGS.get(word, word)
    if word not in allowed:
        raise SettingError(
            f"{source} must be one of {', '.join(allowed)}, "
            f"got {value!r}{did_you_mean(str(value).lower(), allowed)}"
        )
    return word


def number(text: str, kind: Callable[[str], float]) -> float | str:
    """Return the number in `text`, or the text itself for the next check to quote."""
    try:
        return kind(text)
    except ValueError:
        return text


def finding_codes(source: str, value: object) -> tuple[str, ...]:
    """Read the codes to accept. A text may hold several, also in a report's brackets."""
    words = re.findall(r"[^\s,\[\]]+", " ".join(texts(source, value)))
    own = (*codes.ACCEPTABLE, *codes.FATAL)
    return tuple(word.lower() if word.lower() in own else word for word in words)


def require_known_codes(source: str, accepted: Iterable[str], *, has_rules: bool) -> None:
    """A user's rule does not declare its codes, so beside one only a likely typo is refused."""
    for code in accepted:
        if code in codes.FATAL:
            raise SettingError(
                f"{source} cannot take {code!r}, since the ranks cannot go on after that fault; "
                "expect it with pytest.raises(RankError) around ddp_group.run, or with xfail"
            )
        is_typo = difflib.get_close_matches(code.lower(), codes.ACCEPTABLE, cutoff=0.85)
        if code not in codes.ACCEPTABLE and (is_typo or not has_rules):
            nearest = difflib.get_close_matches(code.lower(), codes.ACCEPTABLE, n=1, cutoff=0)[0]
            raise SettingError(
                f"{source} has the unknown code {code!r} (did you mean {nearest!r}?); a report "
                "shows each finding's code in brackets. A code of your own needs its rule in rules="
            )


def listed(value: object) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [] if value is None else [value]


def texts(source: str, value: object) -> tuple[str, ...]:
    if not all(isinstance(text, str) for text in listed(value)):
        raise SettingError(f"{source} must be a list of strings, got {value!r}")
    return tuple(listed(value))


def rules(source: str, value: object) -> tuple[Rule, ...]:
    if not all(map(callable, listed(value))):
        raise SettingError(
            f"{source} must be a list of functions that take a trace and yield findings, got "
            f"{value!r}; pass each uncalled"
        )
    return tuple(listed(value))


def flag(source: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{source} must be True or False, got {value!r}")
    return value


def environment(source: str, value: object) -> RankEnvironment | None:
    if value is not None and not isinstance(value, RankEnvironment):
        raise SettingError(
            f"{source} must be a RankEnvironment, such as "
            f"pytest_ddp.strategies.RankEnvironment('srun', [2, 2]), got {value!r}"
        )
    return value


def faults(source: str, value: object) -> tuple[Fault, ...]:
    if not all(isinstance(fault, Fault) for fault in listed(value)):
        raise SettingError(
            f"{source} must be a Fault or a list of them, such as "
            f"pytest_ddp.Fault('SIGTERM', step=3, rank=1), got {value!r}"
        )
    return tuple(listed(value))


def each(source: str, value: object, parse: Callable[[str, Any], T]) -> tuple[T, ...]:
    """Parse one value or each of a list, and drop repeats."""
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise SettingError(f"{source} needs at least one value, got {value!r}")
    return tuple(dict.fromkeys(parse(source, item) for item in values))


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
