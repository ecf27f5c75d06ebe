"""Finding, among the tests that a rank has, the one that the controller names."""

import zlib
from collections.abc import Iterable, Mapping

import pytest

from pytest_ddp._common.text import abbreviate_list, first_line, without_addresses
from pytest_ddp._config.keys import item_key, tests_by_function
from pytest_ddp._config.markers import uses_ranks
from pytest_ddp._protocol.replies import NOT_COLLECTED, RankOutcome


class CollectedTests:
    """A rank's tests, by the keys under which the controller knows them."""

    def __init__(self, items: Iterable[pytest.Item], *, own_collection: bool = False) -> None:
        self._items = {item_key(item): item for item in items}
        self._own_collection = own_collection
        #: By file, why it could not be collected.
        self.errors: dict[str, str] = {}
        #: By file, the reason that it gave for skipping all its tests.
        self.skips: dict[str, str] = {}
        self._unknown_to_controller: dict[str, list[str]] = {}

    def get(self, key: str | None) -> pytest.Item | None:
        return self._items.get(key or "")

    def pair_with(self, controllers: Mapping[str, list[str]]) -> None:
        """Match the tests whose ids depend on the rank by position, and note those left over.

        `controllers` is what `tests_by_function` gave in the controller.
        """
        items = dict(self._items)
        for function, own in tests_by_function(items.values()).items():
            theirs = controllers.get(function, [])
            if len(own) == len(theirs) and set(own) != set(theirs):
                self._items.update(zip(theirs, map(items.__getitem__, own), strict=True))
            elif extra := [key for key in set(own).difference(theirs) if uses_ranks(items[key])]:
                self._unknown_to_controller.setdefault(_file_of(function), []).extend(sorted(extra))

    def take_warning(self, key: str) -> str:
        """Say, once for each file, which of its tests exist in ranks only and so never run."""
        extra = self._unknown_to_controller.pop(_file_of(key), None)
        if not extra:
            return ""
        return (
            f"pytest-ddp does not run {abbreviate_list(extra)}: only ranks collect that, since "
            "pytest itself has no RANK or WORLD_SIZE; use ddp.rank and ddp.world_size in the test"
        )

    def explain_missing(self, rank: int, key: str) -> RankOutcome:
        """Return the outcome of setting up a test that this rank does not have."""
        if (reason := self.skips.get(_file_of(key))) is not None:
            return RankOutcome(rank, "skipped", reason)
        if error := self.errors.get(_file_of(key)) or "\n".join(self.errors.values()):
            summary = "could not collect the tests again"
            return RankOutcome(rank, "failed", summary, details=error, fatal=True)
        return RankOutcome(rank, "failed", NOT_COLLECTED, fatal=True)

    def describe_parameters(self, item: pytest.Item) -> dict[str, str]:
        """Describe each parameter by a text that is equal on two ranks if the values are."""
        if not self._own_collection or not hasattr(item, "callspec"):
            return {}
        return {name: _describe(value) for name, value in item.callspec.params.items()}


def _file_of(key: str) -> str:
    return key.partition("::")[0]


def _describe(value: object) -> str:
    try:
        has_own_repr = type(value).__repr__ is not object.__repr__
        text = without_addresses(repr(value if has_own_repr else getattr(value, "__dict__", value)))
    except Exception:
        return "a value with no repr"
    start = first_line(text, 60)
    return text if start == text else f"{start} (checksum {zlib.crc32(ascii(text).encode()):x})"
