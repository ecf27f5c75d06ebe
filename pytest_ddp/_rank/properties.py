"""A test that has reached a `@given` function, and runs the examples that it is told to."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pytest_ddp._common.random_state import RandomState
from pytest_ddp._compat.hypothesis import Invocation
from pytest_ddp._hypothesis import engine
from pytest_ddp._hypothesis.choices import ChoiceTaker
from pytest_ddp._protocol.replies import ExampleEnded, ExampleLine, Origin, RankOutcome
from pytest_ddp._protocol.requests import Disconnect, Reconnect, Resume, RunExample
from pytest_ddp._rank.link import SET_ASIDE, Link
from pytest_ddp._rank.membership import Membership

#: Runs the user's code as the test's call phase, and says how it ended.
RunAsCall = Callable[[Callable[[], object]], RankOutcome]


class PausedTest:
    """Answers the controller's requests from inside the call of a `@given` function."""

    def __init__(
        self, invocation: Invocation, link: Link, membership: Membership, run_as_call: RunAsCall
    ) -> None:
        self._invocation = invocation
        invocation.global_seed = link.rank
        self._link = link
        self._membership = membership
        self._run_as_call = run_as_call
        self._can_reconnect = membership.can_reconnect
        # Hypothesis itself seeds the generators of Python and NumPy.
        self._generators = replace(RandomState.now(), python=None, numpy=None)
        #: Why the current example does not count, if it does not.
        self._set_aside: Origin = ""

    def serve(self) -> None:
        """Return when the test is to go on, and raise `Interrupted` if it is not."""
        __tracebackhide__ = True
        link = self._link
        with link.interrupts.shielded():
            link.tell(engine.describe(self._invocation))
            link.answer(RankOutcome(link.rank, "passed"))
            while isinstance(request := link.next_request(), RunExample | Disconnect | Reconnect):
                link.answer(self._carry_out(request))
        if not isinstance(
            request, Resume
        ):  # The run was cut short, and wants a teardown or an exit.
            link.put_back()
        if not isinstance(request, Resume) or request.abandon:
            link.interrupts.unwind()

    def _carry_out(self, request: RunExample | Disconnect | Reconnect) -> RankOutcome:
        if isinstance(request, RunExample):
            return self._run(request.explicit)
        if isinstance(request, Reconnect):
            self._link.interrupts.ignore_earlier()
            self._membership.reconnect()
        elif not (self._can_reconnect and self._membership.disconnect()):
            return RankOutcome(self._link.rank, "stopped")
        return RankOutcome(self._link.rank, "passed")

    def _run(self, explicit: int | None) -> RankOutcome:
        self._generators.restore()  # Otherwise an example could not be replayed.
        self._set_aside = ""
        outcome = self._run_as_call(partial(self._example, explicit))
        if self._set_aside and outcome.status == "passed":
            outcome = replace(
                outcome, status="skipped", summary="set the example aside", origin=self._set_aside
            )
        return replace(outcome, health=self._membership.health(scope_ended=False))

    def _example(self, explicit: int | None) -> object:
        __tracebackhide__ = True
        if explicit is None:
            self._drawn_example()
        else:
            self._explicit_example(explicit)
        return SET_ASIDE if self._set_aside else None

    def _drawn_example(self) -> None:
        __tracebackhide__ = True
        invocation, taker = self._invocation, ChoiceTaker(self._link.ask)
        try:
            self._set_aside = "" if invocation.run(taker, self._describe) else "rejected"
        finally:
            observed = invocation.targets, invocation.events
            self._link.tell(ExampleEnded(taker.position, taker.spans, *observed))

    def _explicit_example(self, number: int) -> None:
        __tracebackhide__ = True
        invocation = self._invocation
        expected = invocation.expected_errors[number] or ()
        try:
            self._set_aside = "" if invocation.run_explicit(number, self._describe) else "rejected"
        except KeyboardInterrupt:
            raise
        except expected:
            self._set_aside = "expected"

    def _describe(self, text: object) -> None:
        self._link.tell(ExampleLine(str(text)))
