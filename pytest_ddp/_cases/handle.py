"""The value of the `ddp_case` fixture. It works in the pytest process and in a rank."""

import re
from collections.abc import Callable
from types import TracebackType
from typing import Any

import pytest
from packaging.version import Version

from pytest_ddp._cases.declaration import Declaration, declared, installed, versions
from pytest_ddp._config.keys import CURRENT_ITEM

#: The test property that carries what a block saw, from a rank too.
PROPERTY = "ddp_case"
SEEN, NOT_SEEN = "reproduced", "did not reproduce"

Errors = type[BaseException] | tuple[type[BaseException], ...]


class RegressionCase:
    """The regression case that the running test belongs to."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __repr__(self) -> str:
        return "<ddp_case>"

    def __reduce__(self) -> Any:
        raise TypeError("ddp_case stays in the test: put its block around ddp_group.run")

    def version_is(self, specifier: str) -> bool:
        """Whether the release under test is in a range, written as for `affected`."""
        __tracebackhide__ = True
        _, _, version = self._current()
        return version in versions("specifier", specifier)

    def reproduces(
        self,
        expected: Errors,
        *,
        match: str | re.Pattern[str],
        check: Callable[[Any], bool] | None = None,
    ) -> "Replay":
        """A block that raises this error where the bug is present, and nothing where it is not.

        The arguments are those of `pytest.raises`. The error must come on an affected release
        and must not on a fixed one. Any other error fails the test on every release.
        """
        __tracebackhide__ = True
        if not getattr(match, "pattern", match):
            raise ValueError(f"match must tell the bug from other errors, got {match!r}")
        return Replay(*self._current(), pytest.RaisesExc(expected, match=match, check=check))

    def _current(self) -> tuple[pytest.Item, Declaration, Version]:
        __tracebackhide__ = True
        item = self._config.stash[CURRENT_ITEM]
        case = declared(item)
        if case is None:
            pytest.fail("the ddp_case fixture needs @pytest.mark.ddp_case(...)", pytrace=False)
        version = installed(case.package)
        if version is None:
            pytest.skip(f"{case.package} is not installed")
        return item, case, version


class Replay:
    """One `reproduces` block. Afterwards `error` is the bug's exception, or None."""

    def __init__(
        self,
        item: pytest.Item,
        case: Declaration,
        version: Version,
        symptom: "pytest.RaisesExc[BaseException]",
    ) -> None:
        self._item, self._case, self._version, self._symptom = item, case, version, symptom
        self.error: Any = None

    def __enter__(self) -> "Replay":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        __tracebackhide__ = True
        if error is not None and not self._symptom.matches(error):
            return False
        self.error = error
        observation = PROPERTY, NOT_SEEN if error is None else SEEN
        if observation not in self._item.user_properties:
            self._item.user_properties.append(observation)
        self._judge(error)
        return True

    def _judge(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        case = self._case
        status, release = case.status(self._version), f"{case.package} {self._version}"
        if status == "fixed" and error is not None:
            pytest.fail(f"the bug is back in {release}; {case.fixed} had fixed it ({case.report})")
        if status == "affected" and error is None:
            pytest.fail(
                f"the bug did not reproduce on {release}, which is declared affected "
                f"({case.affected}): the block raised nothing, and should match {self._symptom!r}"
            )
