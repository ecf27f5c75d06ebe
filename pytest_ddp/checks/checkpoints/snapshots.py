"""Copying a run's training state, and comparing the copies from two runs on one rank."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common.text import first_line
from pytest_ddp._state.compare import Gap, rms
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.state_entries import EntryKind, comparable, state_entries, without_ignored
from pytest_ddp._state.store import StoredTensor, TensorStore
from pytest_ddp._state.tensors import dtype_name

#: Everything except gradients.
_KINDS: tuple[EntryKind, ...] = (
    "parameter", "buffer", "optimizer state", "optimizer setting", "value", "attribute",
    "position",
)  # fmt: skip


class EntryCopy(NamedTuple):
    """The value that one state entry had at some moment."""

    kind: EntryKind
    value: StoredTensor | str


#: A copy of each entry of the training state, by label.
StateSnapshot = dict[str, EntryCopy]


class SnapshotDifference(NamedTuple):
    """An entry that is not the same in two snapshots."""

    label: str
    kind: EntryKind
    #: What follows the label in a sentence.
    text: str


def take_snapshot(
    state: Any, ignore: Iterable[str], store: TensorStore, step_result: object = None
) -> StateSnapshot:
    """Copy the entries of `state`, and any tensors and floats that the last step returned."""
    entries = state_entries(state, _KINDS)
    if isinstance(step_result, Tensor | float | dict | tuple):
        entries += state_entries({"returned by the step": step_result}, ["value"])
    return {
        entry.label: EntryCopy(entry.kind, _copy_value(entry.value, store))
        for entry in without_ignored(entries, ignore)
    }


class SnapshotComparer:
    """Compares snapshots, leaving out the attributes that have proved not to be training state.

    An attribute of the user's object counts only if training changes it, unlike a start step, and
    if two uninterrupted runs agree on it, unlike a timer.
    """

    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._excluded_labels: set[str] = set()

    def exclude_constant_attributes(self, start: StateSnapshot, end: StateSnapshot) -> None:
        """Stop comparing the attributes that are the same at both ends of a run."""
        for label, entry in end.items():
            if entry.kind == "attribute" and self.are_equal(entry, start.get(label)):
                self._excluded_labels.add(label)

    def exclude_unrepeatable_attributes(self, one: StateSnapshot, other: StateSnapshot) -> None:
        """Stop comparing the attributes that differ at the same step of two uninterrupted runs."""
        for label, entry in one.items():
            if entry.kind == "attribute" and not self.are_equal(entry, other.get(label)):
                self._excluded_labels.add(label)

    def differences(
        self, actual: StateSnapshot, expected: StateSnapshot, *, positions: bool = False
    ) -> list[SnapshotDifference]:
        """List the entries that differ. An attribute that only `actual` has does not count.

        Nor, without `positions`, does a loader's: a run may find its place by other means.
        """
        return [
            SnapshotDifference(label, entry.kind, text)
            for label, entry in (expected | actual).items()
            if label not in self._excluded_labels and (positions or entry.kind != "position")
            if entry.kind != "attribute" or label in expected
            if (text := self._describe(actual.get(label), expected.get(label)))
        ]

    def are_equal(self, actual: EntryCopy | None, expected: EntryCopy | None) -> bool:
        """Tell whether both entries exist, and agree within the tolerance."""
        return not self._describe(actual, expected)

    def _describe(self, actual: EntryCopy | None, expected: EntryCopy | None) -> str:
        """Say how the resumed run's entry differs from the uninterrupted run's, or return ""."""
        if actual is None:
            return "is missing"
        if expected is None:
            return "is there only after the resume"
        got, wanted = actual.value, expected.value
        if (
            isinstance(got, StoredTensor)
            and isinstance(wanted, StoredTensor)
            and got.shape == wanted.shape
        ):
            return self._describe_tensors(got, wanted)
        got_text, wanted_text = _as_text(got), _as_text(wanted)
        if got_text == wanted_text:
            return ""
        return f"is {first_line(got_text)}, not {first_line(wanted_text)}"

    def _describe_tensors(self, got: StoredTensor, wanted: StoredTensor) -> str:
        if got.dtype == wanted.dtype and all(map(torch.equal, got.chunks(), wanted.chunks())):
            return ""
        gap = Gap.between(got, wanted)
        if gap.size <= (self._rtol * rms(wanted, finite_only=True) if self._rtol else 0):
            return ""
        return f"differs {gap.describe('resumed', 'uninterrupted')}"


def _copy_value(value: object, store: TensorStore) -> StoredTensor | str:
    """Copy a value for comparison. All paths count as equal, since each run may have its own."""
    plain = "a path" if isinstance(value, PathLike) else comparable(value)
    return plain if isinstance(plain, str) else store.add(plain)


def _as_text(value: StoredTensor | str) -> str:
    return value if isinstance(value, str) else f"{dtype_name(value.dtype)}{list(value.shape)}"


def digest_of(entry: EntryCopy | None) -> str | None:
    """Return a text that is equal for two entries of any ranks if they are identical."""
    if entry is None or isinstance(entry.value, str):
        return None if entry is None else str(entry.value)
    return digest_texts(map(digest_tensor, entry.value.chunks()))
