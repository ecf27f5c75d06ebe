"""Finding what differs between the ranks: digests first, and then one tensor at a time."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common.text import abbreviate_list, first_line, name_ranks
from pytest_ddp.checks.replicas.unreduced import explain_unreduced
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.digests import digest_tensor
from pytest_ddp.checks.support.failures import LikelyCause
from pytest_ddp.checks.support.gaps import LargestGap, distance, scale_factor, to_double
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import (
    EntryKind,
    StateEntry,
    comparable_copy,
)

_ABSENT, _NONE = "absent", "None"


class Print(NamedTuple):
    """What a rank tells the others about one leaf."""

    kind: EntryKind
    name: str
    #: The dtype and shape, or the start of a value's text.
    form: str
    digest: str
    #: Only ranks that hold the same part of a sharded tensor should agree.
    part: tuple[int, ...] | None = ()


@dataclass(frozen=True)
class Difference:
    label: str
    kind: EntryKind
    name: str
    #: What follows the label in a sentence.
    text: str
    #: The ranks that agree with each other.
    camps: list[list[int]]
    #: What sets this difference apart, where its size or its kind tells.
    symptom: LikelyCause | None = None
    #: The ranks do not even agree on its dtype, its shape or its presence.
    structural: bool = False

    def __str__(self) -> str:
        return f"{self.label} {self.text}"


def fingerprint(leaf: StateEntry) -> Print:
    value = comparable_copy(leaf.value)
    if isinstance(value, str):
        digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()[:16]
        return Print(leaf.kind, leaf.name, first_line(value, 60), digest)
    shape = tensors.dtype_and_shape(leaf.value) if isinstance(leaf.value, Tensor) else "a number"
    part = tensors.shard_position(leaf.value)
    return Print(leaf.kind, leaf.name, shape, digest_tensor(value), part)


class Comparison:
    """All ranks must make it, and call its methods, alike. They all get the same answers."""

    def __init__(
        self, peers: Peers, leaves: Sequence[StateEntry], rtol: float = 0, atol: float = 0
    ):
        __tracebackhide__ = True
        self._peers, self._rtol, self._atol = peers, rtol, atol
        self._own = {leaf.label: leaf for leaf in leaves}
        gathered = peers.gather({label: fingerprint(leaf) for label, leaf in self._own.items()})
        self._prints: dict[str, dict[int, Print]] = {}
        for rank, prints in gathered.items():
            for label, one in prints.items():
                self._prints.setdefault(label, {})[rank] = one
        camps = {label: self._camps(prints) for label, prints in self._prints.items()}
        self._suspects = {label: found for label, found in camps.items() if found}

    @property
    def is_empty(self) -> bool:
        return not self._prints

    def first(self, *kinds: EntryKind) -> Difference | None:
        """The first leaf, of these kinds or of any, that differs by more than the tolerance."""
        __tracebackhide__ = True
        for label in self._suspects:
            wanted = not kinds or self._any(label).kind in kinds
            if wanted and (found := self._measure(label)):
                return found
        return None

    def tally(self, kind: EntryKind) -> str:
        """How far the difference has spread."""
        names = [self._any(label).name for label in self._suspects if self._any(label).kind == kind]
        total = sum(self._any(label).kind == kind for label in self._prints)
        listed = abbreviate_list(list(dict.fromkeys(names)))
        return f"{len(names)} of {total} {kind}s are not identical: {listed}." * (len(names) > 1)

    def unreduced(self) -> LikelyCause:
        """Why gradients differ between the ranks."""
        __tracebackhide__ = True
        own = {f.name: f.value for f in self._own.values() if f.kind == "parameter"}
        gathered = self._peers.gather(
            [name for name, one in own.items() if one.requires_grad and one.grad is None]
        )
        unused = list(dict.fromkeys(name for names in gathered.values() for name in names))
        return explain_unreduced(unused, sharded=any(map(tensors.is_sharded, own.values())))

    def _any(self, label: str) -> Print:
        return next(iter(self._prints[label].values()))

    def _camps(self, prints: Mapping[int, Print]) -> list[list[int]]:
        """The ranks by what they hold, or nothing if they agree."""
        forms = _fold((r, prints[r].form if r in prints else _ABSENT) for r in self._peers.ranks)
        if len(forms) > 1:
            return forms
        for holders in _fold((r, one.part) for r, one in prints.items() if one.part is not None):
            if len(camps := _fold((rank, prints[rank].digest) for rank in holders)) > 1:
                return camps
        return []

    def _measure(self, label: str) -> Difference | None:
        __tracebackhide__ = True
        prints, camps, first = self._prints[label], self._suspects[label], self._any(label)
        forms = [prints[camp[0]].form if camp[0] in prints else _ABSENT for camp in camps]
        if len(set(forms)) > 1:
            text, symptom = _unlike(first.kind, forms, camps)
            return Difference(label, first.kind, first.name, text, camps, symptom, True)
        speaks = any(camp[0] == self._peers.rank for camp in camps)
        gathered = self._peers.gather(comparable_copy(self._own[label].value) if speaks else None)
        base, *others = (gathered[camp[0]] for camp in camps)
        for camp, other in zip(camps[1:], others, strict=True):
            sides = f"on {name_ranks(camps[0])}", f"on {name_ranks(camp)}"
            if not (isinstance(base, Tensor) and isinstance(other, Tensor)):
                text = f"differs {sides[0]} and {sides[1]}; both begin {forms[0]}"
                return Difference(label, first.kind, first.name, text, camps)
            if not self._is_close(base, other):
                gap = LargestGap.between(base, other)
                symptom = _symptom(base, other, gap, self._peers.size)
                text = f"differs {gap.describe(*sides)}"
                return Difference(label, first.kind, first.name, text, camps, symptom)
        return None

    def _is_close(self, base: Tensor, other: Tensor) -> bool:
        allowed = self._atol + self._rtol * to_double(base).abs().nan_to_num(0, 0)
        return bool((distance(base, other) <= allowed).all())


def disagreeing(difference: Difference) -> str:
    """All camps, where the headline's two are not all."""
    camps = difference.camps
    return f"They disagree as {' | '.join(map(name_ranks, camps))}." if len(camps) > 2 else ""


def _unlike(
    kind: EntryKind, forms: list[str], camps: list[list[int]]
) -> tuple[str, LikelyCause | None]:
    missing = kind == "gradient" and _NONE in forms
    words = ["missing" if missing and form == _NONE else form for form in forms]
    text = "is " + ", ".join(f"{w} on {name_ranks(c)}" for w, c in zip(words, camps, strict=True))
    if missing:
        return text, LikelyCause(
            "a missing gradient: some ranks did not use the parameter, or ran no backward",
            "use every parameter on every rank, or pass find_unused_parameters=True to DDP",
        )
    if kind in ("parameter", "buffer"):
        return text, LikelyCause(
            "the ranks built different models", "build the same one on every rank"
        )
    return text, None


def _symptom(base: Tensor, other: Tensor, gap: LargestGap, world_size: int) -> LikelyCause | None:
    if not math.isfinite(gap.size):
        return LikelyCause(
            "a NaN or an infinity arose on some ranks only, where no reduction spread it",
            "find it with torch.autograd.set_detect_anomaly(True), and let all ranks decide "
            "together whether to skip a step",
        )
    ratio = scale_factor(other, base, 1e-2) if base.numel() > 1 else None
    if ratio and math.isclose(max(ratio, 1 / ratio), world_size, rel_tol=1e-2):
        return LikelyCause(
            f"they differ by a factor of the world size ({world_size}): some ranks hold a sum "
            "where the others hold a mean, or their own share",
            "use all_reduce rather than reduce, and divide on every rank",
        )
    # In a coarse dtype a whole optimizer step can be as small as a rounding error.
    precise = base.dtype in (torch.float32, torch.float64) and base.ndim
    if precise and gap.size <= 4 * torch.finfo(base.dtype).eps * float(base.abs().max()):
        return LikelyCause(
            "the gap is as small as a rounding error: the ranks may add in different orders, or "
            "have just begun to drift",
            "compute it once and broadcast it; assert_in_sync accepts such a gap with rtol=",
        )
    return None


def _fold(pairs: Iterable[tuple[int, object]]) -> list[list[int]]:
    camps: dict[object, list[int]] = {}
    for rank, key in pairs:
        camps.setdefault(key, []).append(rank)
    return list(camps.values())
