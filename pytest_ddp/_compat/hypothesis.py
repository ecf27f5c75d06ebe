"""Private parts of Hypothesis: running one example, and making one choice."""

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
    """What this module needs and the installed Hypothesis lacks."""
    state = getattr(core, "StateForActualGivenExecution", None)
    needed = [(core, "execute_explicit_examples"), (ConjectureData, "_draw")]
    needed.append((core, "deterministic_PRNG"))
    return [
        name
        for owner, name in (*needed, (state, "execute_once"), (state, "run_engine"))
        if not hasattr(owner, name)
    ]


def own_settings(function: Any) -> settings | None:
    return getattr(function, "_hypothesis_internal_use_settings", None)


def replace_settings(function: Any, new: settings) -> None:
    getattr(function, "__func__", function)._hypothesis_internal_use_settings = new


def chosen_deadline(given: settings) -> timedelta | None:
    """None in place of Hypothesis's default, which no start of ranks would meet."""
    return None if given.deadline == _DEFAULT_DEADLINE else given.deadline


# In a rank.


class Source(Protocol):
    """Where a rank's choices come from."""

    def span(self, event: int) -> None: ...

    def choose(self, question: dict[str, Any]) -> Any:
        """None if the example is over."""


class _RelayedData(ConjectureData):
    def __init__(self, source: Source) -> None:
        self._source: Source | None = None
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
    """One call of a `@given` function, stopped before its first example."""

    def __init__(self, run_explicit: Callable[..., Any], state: Any, test: Any, *rest: Any) -> None:
        self._run_explicit, self._state, self._test, self._rest = run_explicit, state, test, rest
        state.settings = settings(state.settings, deadline=chosen_deadline(state.settings))
        self.settings: settings = state.settings
        self.name: str = test.__name__
        self.seed: object = test._hypothesis_internal_use_seed
        self._explicit = list(reversed(getattr(test, "hypothesis_explicit_examples", ())))
        #: For each `@example`, the exceptions that its `xfail` expects.
        self.expected_errors: list[Any] = [example.raises for example in self._explicit]
        #: For Python's and NumPy's generators, which Hypothesis would seed alike on all ranks.
        self.global_seed = 0
        self.targets: dict[str, float] = {}
        self.events: dict[str, Any] = {}

    def run(self, source: Source, remark: Callable[[str], None]) -> bool:
        """Run a drawn example. Returns False if it was rejected."""
        __tracebackhide__ = True
        data = _RelayedData(source)
        self.targets, self.events = data.target_observations, data.events
        known = inspect.signature(self._state.execute_once).parameters
        printing = "print_example" if "print_example" in known else "print_test_case"
        return self._execute(remark, data, is_final=True, **{printing: True})

    def run_explicit(self, number: int, remark: Callable[[str], None]) -> bool:
        """Likewise an `@example`, whose `xfail` is left to the caller."""
        __tracebackhide__ = True
        example = copy.copy(self._explicit[number])
        object.__setattr__(example, "raises", None)
        test = SimpleNamespace(
            hypothesis_explicit_examples=[example], hypothesis=self._test.hypothesis
        )
        accepted: list[bool] = []
        state = copy.copy(self._state)
        state.execute_once = lambda *a, **k: accepted.append(self._execute(remark, *a, **k))
        for failure in list(self._run_explicit(state, test, *self._rest)):
            raise failure[1] if isinstance(failure, tuple) else failure.exception
        return all(accepted)

    def _execute(self, remark: Callable[[str], None], data: Any, **options: Any) -> bool:
        __tracebackhide__ = True
        try:
            seeding = partial(deterministic_PRNG, self.global_seed)
            with with_reporter(remark), patch.object(core, "deterministic_PRNG", seeding):  # type: ignore[arg-type]
                result = self._state.execute_once(data, **options)
        except (UnsatisfiedAssumption, StopTest):
            return False
        except BaseException as error:
            if data.frozen and isinstance(error, Exception):  # Raised on a rejection's way out.
                return False
            self._trim_traceback(error)
            raise
        if result is not None:
            pytest.fail(f"a test under @given must return None, got {result!r}", pytrace=False)
        return not data.frozen

    def _trim_traceback(self, error: BaseException) -> None:
        """To the user's function, past the wrappers that pose as it."""
        code = getattr(inspect.unwrap(self._test.hypothesis.inner_test), "__code__", None)
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code is not code:
            entry = entry.tb_next
        error.__traceback__ = entry or error.__traceback__


def intercepting(serve: Callable[[Invocation], None]) -> AbstractContextManager[object]:
    """Hand each call of a user's `@given` function to `serve`, in place of Hypothesis's engine."""
    original = core.execute_explicit_examples

    def run_examples(state: Any, test: Any, *rest: Any) -> Any:
        __tracebackhide__ = True
        home = getattr(inspect.unwrap(test.hypothesis.inner_test), "__module__", None) or ""
        if home.startswith("hypothesis.") and home != "hypothesis.stateful":
            return original(state, test, *rest)  # `find`, or a strategy's `example()`.
        with patch.object(core, "execute_explicit_examples", original):
            serve(Invocation(original, state, test, *rest))
        state.run_engine, state.ever_executed = lambda: None, True
        return ()

    return patch.object(core, "execute_explicit_examples", run_examples)


# In the controller.


class Chooser:
    """The engine's side of one example, from the value of `st.data()`."""

    def __init__(self, drawn: Any) -> None:
        self._data = drawn.conjecture_data
        self._depth = self._data.depth

    def span(self, event: int) -> None:
        if not isinstance(event, bool):
            self._data.start_span(event)
        elif self._data.depth > self._depth:
            self._data.stop_span(discard=event)

    def choose(self, question: dict[str, Any]) -> Any:
        self._data.unique_element_depth = question["unique"]
        return getattr(self._data, f"draw_{question['kind']}")(**question["arguments"])

    def observe(self, targets: dict[str, float], events: dict[str, Any]) -> None:
        for label, value in targets.items():
            self._data.target_observations.setdefault(label, value)
        self._data.events.update(events)


def is_final_example() -> bool:
    return bool(current_build_context().is_final)


def set_identity(function: Any, key: str) -> None:
    """The example database tells properties apart by it."""
    function._hypothesis_internal_add_digest = key.encode(errors="replace")


@contextmanager
def reporting_to(item: pytest.Item, remark: Callable[[str], None]) -> Iterator[None]:
    """Pass the engine's statistics on to Hypothesis's own plugin."""

    def note(statistics: Any) -> None:
        named: Any = {**statistics, "nodeid": item.nodeid}
        vars(item)["hypothesis_statistics"] = describe_statistics(named)

    with collector.with_value(note), with_reporter(remark):  # type: ignore[arg-type]
        yield
