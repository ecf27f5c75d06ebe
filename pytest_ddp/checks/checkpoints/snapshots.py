"""Copying a run's training state, and comparing the copies from two runs on one rank."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, NamedTuple

from torch import Tensor

from pytest_ddp._common.text import first_line
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.gaps import LargestGap, distance, rms
from pytest_ddp.checks.support.name_patterns import without_ignored
from pytest_ddp.checks.support.state_entries import EntryKind, comparable_copy, state_entries

#: Everything except gradients.
_KINDS: tuple[EntryKind, ...] = (
    "parameter", "buffer", "optimizer state", "optimizer setting", "value", "attribute",
)  # fmt: skip


class EntryCopy(NamedTuple):
    """The value that one state entry had at some moment."""

    kind: EntryKind
    value: Tensor | str


#: A copy of each entry of the training state, by label.
StateSnapshot = dict[str, EntryCopy]


class SnapshotDifference(NamedTuple):
    """An entry that is not the same in two snapshots."""

    label: str
    kind: EntryKind
    #: What follows the label in a sentence.
    text: str


def take_snapshot(state: Any, ignore: Iterable[str], step_result: object = None) -> StateSnapshot:
    """Copy the entries of `state`, and any tensors and floats that the last step returned."""
    entries = state_entries(state, _KINDS)
    if isinstance(step_result, Tensor | float | dict | tuple):
        entries += state_entries({"returned by the step": step_result}, ["value"])
    return {
        entry.label: EntryCopy(entry.kind, _copy_value(entry.value))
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
        self, actual: StateSnapshot, expected: StateSnapshot
    ) -> list[SnapshotDifference]:
        """List the entries that differ. An attribute that only `actual` has does not count."""
        return [
            SnapshotDifference(label, entry.kind, text)
            for label, entry in (expected | actual).items()
            if label not in self._excluded_labels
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
        if isinstance(got, Tensor) and isinstance(wanted, Tensor) and got.shape == wanted.shape:
            return self._describe_tensors(got, wanted)
        got_text, wanted_text = _as_text(got), _as_text(wanted)
        if got_text == wanted_text:
            return ""
        return f"is {first_line(got_text)}, not {first_line(wanted_text)}"

    def _describe_tensors(self, got: Tensor, wanted: Tensor) -> str:
        allowed = (
            self._rtol * rms(wanted.nan_to_num(nan=0, posinf=0, neginf=0)) if self._rtol else 0
        )
        if (distance(got, wanted) <= allowed).all():
            return ""
        return f"differs {LargestGap.between(got, wanted).describe('resumed', 'uninterrupted')}"


def _copy_value(value: object) -> Tensor | str:
    """Copy a value for comparison. All paths count as equal, since each run may have its own."""
    return "a path" if isinstance(value, PathLike) else comparable_copy(value)


def _as_text(value: Tensor | str) -> str:
    return tensors.dtype_and_shape(value) if isinstance(value, Tensor) else value
