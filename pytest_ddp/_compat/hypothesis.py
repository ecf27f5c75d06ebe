"""This module holds every use of Hypothesis's private parts.

Hypothesis has no public way to run one example in one process while its engine makes the choices in
another. In a rank, `intercepting` stops a `@given` function before its first example, and
`Invocation` runs examples one at a time. In the controller, `Chooser` answers each of their choices
from the real engine.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

import pytest
from hypothesis import core, settings
from hypothesis.control import current_build_context
from hypothesis.errors import StopTest, UnsatisfiedAssumption
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.entropy import deterministic_PRNG
from hypothesis.internal.intervalsets import IntervalSet as IntervalSet
from hypothesis.reporting import with_reporter
from hypothesis.statistics import collector, describe_statistics

_DEFAULT_DEADLINE = timedelta(milliseconds=200)


def missing_parts() -> list[str]:
    """Return the names that this module needs and the installed Hypothesis lacks."""
    state = getattr(core, "StateForActualGivenExecution", None)
    needed = [
        (core, "execute_explicit_examples"),
        (ConjectureData, "_draw"),
        (core, "deterministic_PRNG"),
        (state, "execute_once"),
        (state, "run_engine"),
    ]
    return [name for owner, name in needed if not hasattr(owner, name)]


def own_settings(function: Any) -> settings | None:
    """Return the settings of a `@given` function, or None for a function that has none."""
    return getattr(function, "_hypothesis_internal_use_settings", None)


def replace_settings(function: Any, new: settings) -> None:
    """Give a `@given` function or method new settings; `@settings` cannot be applied twice."""
    getattr(function, "__func__", function)._hypothesis_internal_use_settings = new


def chosen_deadline(given: settings) -> timedelta | None:
    """Return the deadline that the user chose, or None if it is Hypothesis's default.

    No example that starts ranks would meet the default.
    """
    return None if given.deadline == _DEFAULT_DEADLINE else given.deadline


# In a rank.


class ChoiceSource(Protocol):
    """Supplies the choices of the example that a rank is running."""

    def span(self, event: int) -> None:
        """Note that a span starts or stops. Spans tell the shrinker which choices go together.

        An int starts a span with that label. A bool stops one, and says whether to discard it.
        """

    def choose(self, question: dict[str, Any]) -> Any:
        """Return the value of one primitive choice, or None if the engine has ended the example."""


class _RelayedData(ConjectureData):
    """A `ConjectureData` that gets each choice from a `ChoiceSource`, and tells it of each span."""

    def __init__(self, source: ChoiceSource) -> None:
        # The base constructor starts the top span, which the engine's side has of its own.
        self._source: ChoiceSource | None = None
        super().__init__(random=None)
        self._source = source

    def _draw(self, choice_type: Any, constraints: Any, *, observe: bool, forced: Any) -> Any:
        __tracebackhide__ = True
        assert self._source is not None
        value = self._source.choose(
            {
                "kind": choice_type,
                "arguments": {**constraints, "forced": forced, "observe": observe},
                "unique": getattr(self, "unique_element_depth", 0),
            }
        )
        if value is None:
            self.mark_overrun()
        return super()._draw(choice_type, constraints, observe=observe, forced=value)

    def start_span(self, label: int) -> None:
        super().start_span(label)
        if self._source is not None:
            self._source.span(label)

    def stop_span(self, *, discard: bool = False) -> None:
        if self._source is not None and not self.frozen:
            self._source.span(discard)
        super().stop_span(discard=discard)


class Invocation:
    """One call of a `@given` function, stopped before its first example.

    `run_explicit` is Hypothesis's `execute_explicit_examples`, and the other arguments are those
    that `@given` called it with.
    """

    def __init__(self, run_explicit: Callable[..., Any], state: Any, test: Any, *rest: Any) -> None:
        self._run_explicit, self._state, self._test, self._rest = run_explicit, state, test, rest
        state.settings = settings(state.settings, deadline=chosen_deadline(state.settings))
        self.settings: settings = state.settings
        self.name: str = test.__name__
        self.seed: object = test._hypothesis_internal_use_seed
        self._explicit = list(reversed(getattr(test, "hypothesis_explicit_examples", ())))
        #: For each `@example`, the exceptions that its `xfail` expects.
        self.expected_errors: list[Any] = [example.raises for example in self._explicit]
        #: The seed of Python's and NumPy's generators. `deterministic_PRNG` would use 0 on every
        #: rank, so it is patched to use this.
        self.global_seed = 0
        #: What the last drawn example passed to `target()` and to `event()`.
        self.targets: dict[str, float] = {}
        self.events: dict[str, Any] = {}

    def run(self, source: ChoiceSource, remark: Callable[[str], None]) -> bool:
        """Run one example with choices from `source`. Return False if it was rejected.

        `remark` is given what Hypothesis prints: the example's arguments, and any notes.
        """
        __tracebackhide__ = True
        data = _RelayedData(source)
        self.targets, self.events = data.target_observations, data.events
        # Newer releases of Hypothesis call `print_example` `print_test_case`.
        parameters = inspect.signature(self._state.execute_once).parameters
        print_option = "print_example" if "print_example" in parameters else "print_test_case"
        return self._execute(remark, data, is_final=True, **{print_option: True})

    def run_explicit(self, number: int, remark: Callable[[str], None]) -> bool:
        """Run the `@example` of this number. Return False if it was rejected.

        Its `xfail` is ignored here; the caller compares any error with `expected_errors`.
        """
        __tracebackhide__ = True
        example = copy.copy(self._explicit[number])
        object.__setattr__(example, "raises", None)
        test = SimpleNamespace(
            hypothesis_explicit_examples=[example], hypothesis=self._test.hypothesis
        )
        accepted: list[bool] = []

        def execute_once(*args: Any, **kwargs: Any) -> None:
            accepted.append(self._execute(remark, *args, **kwargs))

        state = copy.copy(self._state)
        state.execute_once = execute_once
        for failure in list(self._run_explicit(state, test, *self._rest)):
            # Depending on the release, a failure is a pair or an object with an `exception`.
            raise failure[1] if isinstance(failure, tuple) else failure.exception
        return all(accepted)

    def _execute(self, remark: Callable[[str], None], data: Any, **options: Any) -> bool:
        """Call Hypothesis's `execute_once`. Return False if the example was rejected."""
        __tracebackhide__ = True
        try:
            seeding = partial(deterministic_PRNG, self.global_seed)
            with with_reporter(remark), patch.object(core, "deterministic_PRNG", seeding):  # type: ignore[arg-type]
                result = self._state.execute_once(data, **options)
        except (UnsatisfiedAssumption, StopTest):
            return False
        except BaseException as error:
            # Frozen data means that the example had been rejected, and this came while unwinding.
            if data.frozen and isinstance(error, Exception):
                return False
            self._trim_traceback(error)
            raise error  # In Python 3.10 a bare `raise` brings the whole traceback back.
        if result is not None:
            pytest.fail(f"a test under @given must return None, got {result!r}", pytrace=False)
        return not data.frozen

    def _trim_traceback(self, error: BaseException) -> None:
        """Make the traceback start at the user's function.

        Hypothesis's wrappers take that function's name, so it is found by its code object.
        """
        code = getattr(inspect.unwrap(self._test.hypothesis.inner_test), "__code__", None)
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code is not code:
            entry = entry.tb_next
        error.__traceback__ = entry or error.__traceback__


def intercepting(serve: Callable[[Invocation], None]) -> AbstractContextManager[object]:
    """Hand each call of a user's `@given` function to `serve`, in place of Hypothesis's engine.

    It patches `core.execute_explicit_examples`, which `@given` calls before it runs any example.
    """
    original = core.execute_explicit_examples

    def run_examples(state: Any, test: Any, *rest: Any) -> Any:
        __tracebackhide__ = True
        module = getattr(inspect.unwrap(test.hypothesis.inner_test), "__module__", None) or ""
        if module.startswith("hypothesis.") and module != "hypothesis.stateful":
            # This is Hypothesis's own use of `@given`, in `find` or a strategy's `example()`.
            return original(state, test, *rest)
        with patch.object(core, "execute_explicit_examples", original):
            serve(Invocation(original, state, test, *rest))
        # Keep `@given` from searching by itself, and from skipping the test as never run.
        state.run_engine = lambda: None
        state.ever_executed = True
        return ()

    return patch.object(core, "execute_explicit_examples", run_examples)


# In the controller.


class Chooser:
    """Makes the choices of one example in the engine, given the value drawn from `st.data()`."""

    def __init__(self, drawn: Any) -> None:
        self._data = drawn.conjecture_data
        self._depth = self._data.depth

    def span(self, event: int) -> None:
        """Replay an event of `ChoiceSource.span`, but never stop a span that the engine started."""
        if not isinstance(event, bool):
            self._data.start_span(event)
        elif self._data.depth > self._depth:
            self._data.stop_span(discard=event)

    def choose(self, question: dict[str, Any]) -> Any:
        """Draw the primitive value that a rank's `_RelayedData` has asked for."""
        self._data.unique_element_depth = question["unique"]
        return getattr(self._data, f"draw_{question['kind']}")(**question["arguments"])

    def observe(self, targets: dict[str, float], events: dict[str, Any]) -> None:
        """Pass a rank's `target()` and `event()` calls on. The first score for a label is kept."""
        for label, value in targets.items():
            self._data.target_observations.setdefault(label, value)
        self._data.events.update(events)


def is_final_example() -> bool:
    """Return whether the engine is replaying a failing example for its report."""
    return bool(current_build_context().is_final)


def set_identity(function: Any, key: str) -> None:
    """Set the key by which the example database tells this property from others."""
    function._hypothesis_internal_add_digest = key.encode(errors="replace")


@contextmanager
def reporting_to(item: pytest.Item, remark: Callable[[str], None]) -> Iterator[None]:
    """Send the engine's output to `remark`, and its statistics to Hypothesis's own plugin."""

    def note(statistics: Any) -> None:
        named: Any = {**statistics, "nodeid": item.nodeid}
        vars(item)["hypothesis_statistics"] = describe_statistics(named)

    with collector.with_value(note), with_reporter(remark):  # type: ignore[arg-type]
        yield
