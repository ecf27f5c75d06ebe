"""The value of the `ddp_case` fixture, for the pytest process and for ranks."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
from packaging.version import Version

from pytest_ddp._cases.declaration import (
    Declaration,
    declaration_of,
    installed_version,
    parse_ranges,
)
from pytest_ddp._common.errors import text_of
from pytest_ddp._config.keys import CURRENT_ITEM

#: A block records its observation under this name in `item.user_properties`, which reach the
#: pytest process from a rank too.
OBSERVATION_PROPERTY = "ddp_case"
REPRODUCED, NOT_REPRODUCED = "reproduced", "did not reproduce"

Errors = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Symptom:
    """The error by which a bug shows. pytest has its own such matcher only from 8.4 on."""

    expected: Errors
    match: str | re.Pattern[str]
    check: Callable[[Any], bool] | None

    def __post_init__(self) -> None:
        for kind in self._kinds:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(f"reproduces takes an exception class or a tuple, got {kind!r}")
        try:
            re.compile(self.match)
        except re.error as error:
            raise ValueError(
                f"match must be a regular expression, got {self.match!r} ({error}); use re.escape"
            ) from None

    def __str__(self) -> str:
        names = " or ".join(kind.__name__ for kind in self._kinds)
        return f"{names} with {getattr(self.match, 'pattern', self.match)!r}"

    def matches(self, error: BaseException) -> bool:
        """Judge the error as `pytest.raises` would, which also searches its notes."""
        text = "\n".join([text_of(error), *getattr(error, "__notes__", ())])
        if not (isinstance(error, self._kinds) and re.search(self.match, text)):
            return False
        return self.check is None or bool(self.check(error))

    @property
    def _kinds(self) -> tuple[type[BaseException], ...]:
        return self.expected if isinstance(self.expected, tuple) else (self.expected,)


class RegressionCase:
    """The regression case that the running test belongs to."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __repr__(self) -> str:
        return "<ddp_case>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "the ddp_case fixture cannot be sent to the ranks; put its `reproduces` block around "
            "the call of ddp_group.run instead"
        )

    def version_is(self, specifier: str) -> bool:
        """Return whether the release under test is in a range, written as for `affected`."""
        __tracebackhide__ = True
        _, _, version = self._current_case()
        return parse_ranges("specifier", specifier).admits(version)

    def reproduces(
        self,
        expected: Errors,
        *,
        match: str | re.Pattern[str],
        check: Callable[[Any], bool] | None = None,
    ) -> "Replay":
        """Return a context manager for code that raises this error only where the bug is present.

        The arguments are those of `pytest.raises`. The error must come on an affected release and
        must not on a fixed one. Any other error fails the test on every release.
        """
        __tracebackhide__ = True
        if not getattr(match, "pattern", match):
            raise ValueError(
                f"match must tell the bug from other errors, got {match!r}; give a part of the "
                "error's message"
            )
        return Replay(*self._current_case(), Symptom(expected, match, check))

    def _current_case(self) -> tuple[pytest.Item, Declaration, Version]:
        """Return the running test, its case and the installed version of the case's package.

        The fixture lasts for the session, so these are looked up at each call.
        """
        __tracebackhide__ = True
        item = self._config.stash[CURRENT_ITEM]
        case = declaration_of(item)
        if case is None:
            pytest.fail("the ddp_case fixture needs @pytest.mark.ddp_case(...)", pytrace=False)
        version = installed_version(case.package)
        if version is None:
            pytest.skip(f"{case.package} is not installed")
        return item, case, version


class Replay:
    """The context manager of one `reproduces` block.

    After the block, `error` is the bug's exception, or None if the bug did not show.
    """

    def __init__(
        self, item: pytest.Item, case: Declaration, version: Version, symptom: Symptom
    ) -> None:
        self._item, self._case, self._version, self._symptom = item, case, version, symptom
        self.error: Any = None

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        __tracebackhide__ = True
        if error is not None and not self._symptom.matches(error):
            return False
        self.error = error
        observation = OBSERVATION_PROPERTY, NOT_REPRODUCED if error is None else REPRODUCED
        if observation not in self._item.user_properties:
            self._item.user_properties.append(observation)
        self._judge(error)
        return True

    def _judge(self, error: BaseException | None) -> None:
        """Fail the test if what the block saw contradicts the declaration."""
        __tracebackhide__ = True
        case = self._case
        status, release = case.status(self._version), f"{case.package} {self._version}"
        if status == "fixed" and error is not None:
            if case.fixed and self._version.is_prerelease and self._version < case.fixed:
                pytest.fail(
                    f"the bug is back in {release}, which counts as having the fix of {case.fixed} "
                    f"({case.report}); if the fix has not been made yet, add "
                    f"'=={self._version.public}' to the list in the marker's affected="
                )
            pytest.fail(f"the bug is back in {release}; {case.fixed} had fixed it ({case.report})")
        if status == "affected" and error is None:
            pytest.fail(
                f"the bug did not reproduce on {release}, which is declared affected "
                f"({case.affected}): the block raised nothing, and should match "
                f"{self._symptom}; correct the test, or the marker's affected="
            )
