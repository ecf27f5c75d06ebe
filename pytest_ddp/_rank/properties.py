"""A test that has reached a `@given` function, and runs the examples that it is told to."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from pytest_ddp._compat.hypothesis import Invocation
from pytest_ddp._hypothesis import engine
from pytest_ddp._hypothesis.choices import Follower
from pytest_ddp._protocol.messages import Drawn, Example, Leave, Outcome, Rejoin, Remark, Resume
from pytest_ddp._protocol.verdict import EXPECTED, REJECTED
from pytest_ddp._rank.body import SET_ASIDE
from pytest_ddp._rank.link import Link
from pytest_ddp._rank.membership import Membership

#: Runs the user's code as the test's call phase.
Judge = Callable[[Callable[[], object]], Outcome]


class Examples:
    def __init__(self, call: Invocation, link: Link, membership: Membership, judge: Judge) -> None:
        self._call = call
        call.global_seed = link.rank
        self._link = link
        self._membership = membership
        self._judge = judge
        self._can_rejoin = membership.can_rejoin
        self._restore_generators = _snapshot_generators(membership.context.device)
        self._excuse = ""

    def serve(self) -> None:
        __tracebackhide__ = True
        link = self._link
        with link.watcher.shielded():
            link.tell(engine.describe(self._call))
            link.tell(Outcome(link.rank, "passed"))
            while isinstance(request := link.next_request(), Example | Leave | Rejoin):
                link.tell(self._answer(request))
        if not isinstance(request, Resume) or request.abandon:
            link.watcher.unwind()

    def _answer(self, request: Example | Leave | Rejoin) -> Outcome:
        if isinstance(request, Example):
            return self._run(request.explicit)
        if isinstance(request, Rejoin):
            self._link.watcher.forget_releases()
            self._membership.rejoin()
        elif not (self._can_rejoin and self._membership.leave()):
            return Outcome(self._link.rank, "stopped")
        return Outcome(self._link.rank, "passed")

    def _run(self, explicit: int | None) -> Outcome:
        self._restore_generators()  # Or an example could not be replayed.
        self._excuse = ""
        outcome = self._judge(partial(self._play, explicit))
        if self._excuse and outcome.status == "passed":
            outcome = replace(
                outcome,
                status="skipped",
                summary="set the example aside",
                exception_name=self._excuse,
            )
        return replace(outcome, health=self._membership.health(scope_ended=False))

    def _play(self, explicit: int | None) -> object:
        __tracebackhide__ = True
        if explicit is None:
            self._drawn()
        else:
            self._given(explicit)
        return SET_ASIDE if self._excuse else None

    def _drawn(self) -> None:
        __tracebackhide__ = True
        call, follower = self._call, Follower(self._link.ask)
        try:
            self._excuse = "" if call.run(follower, self._remark) else REJECTED
        finally:
            self._link.tell(Drawn(follower.position, follower.spans, call.targets, call.events))

    def _given(self, number: int) -> None:
        __tracebackhide__ = True
        expected = self._call.expected_errors[number] or ()
        try:
            self._excuse = "" if self._call.run_explicit(number, self._remark) else REJECTED
        except KeyboardInterrupt:
            raise
        except expected:
            self._excuse = EXPECTED

    def _remark(self, text: object) -> None:
        self._link.tell(Remark(str(text)))


def _snapshot_generators(device: torch.device) -> Callable[[], None]:
    """Hypothesis itself seeds those of Python and NumPy."""
    on_cpu = torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    return restore
