"""The orders that can be forced on a test, and the codes by which a user names one."""

import re
from dataclasses import dataclass

from pytest_ddp._protocol.watch import Stop

_STOP = r"(\d+)\.([0-9a-f]{8})\.(\d+)"


@dataclass(frozen=True)
class FileOrder:
    """Two ranks stop at their accesses. The first goes on as far as it can, and then the second."""

    first: Stop
    second: Stop

    @property
    def code(self) -> str:
        return "-".join(f"{s.rank}.{s.site}.{s.occurrence}" for s in (self.first, self.second))

    def reversed(self) -> "FileOrder":
        return FileOrder(self.second, self.first)


@dataclass(frozen=True)
class LateResult:
    """The results of the async calls from one site come only when they are waited for."""

    site: str

    @property
    def code(self) -> str:
        return f"late-{self.site}"


@dataclass(frozen=True)
class SeparateInterpreters:
    """Each rank imports for itself. With `same_seed`, all still share one hash seed."""

    same_seed: bool = False

    @property
    def code(self) -> str:
        return "separate" if self.same_seed else "hash"


Order = FileOrder | LateResult | SeparateInterpreters


def parse(code: str) -> Order | None:
    """Return the order with this code, or None if it is no code."""
    code = code.strip().lower()
    if code in ("hash", "separate"):
        return SeparateInterpreters(same_seed=code == "separate")
    if found := re.fullmatch(r"late-([0-9a-f]{8})", code):
        return LateResult(found[1])
    if (found := re.fullmatch(f"{_STOP}-{_STOP}", code)) and found[1] != found[4]:
        return FileOrder(*(Stop(int(found[n]), found[n + 1], int(found[n + 2])) for n in (1, 4)))
    return None
