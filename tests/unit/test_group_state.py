"""The states of a group of ranks, and when the controller steps in, on a fake clock."""

from functools import reduce
from types import SimpleNamespace

import pytest
from simulated import FakeClock

from pytest_ddp._run import group
from pytest_ddp._run.group import GroupChange, GroupState
from pytest_ddp._run.policy import Action, WaitPolicy
from pytest_ddp._run.supervisor import Deadline


def after(*changes, start=GroupState.READY):
    return reduce(GroupState.after, (GroupChange[name] for name in changes), start)


def reachable_from(start):
    found = {start}
    for _ in GroupState:
        for known in list(found):
            found |= {after(change.name, start=known) for change in allowed_in(known)}
    return found


def allowed_in(current):
    for change in GroupChange:
        try:
            current.after(change)
        except RuntimeError:
            continue
        yield change


@pytest.mark.parametrize(
    ("changes", "end"),
    [
        ("REQUEST_BROKE", "BROKEN"),
        ("FOUND_UNFIT", "RETIRED"),
        ("FOUND_UNFIT REQUEST_BROKE FOUND_UNFIT", "BROKEN"),
        ("PROPERTY_REACHED RESUMED", "READY"),
        ("PROPERTY_REACHED REQUEST_BROKE RESUMED", "BROKEN"),
        ("PROPERTY_REACHED REQUEST_BROKE MENDED RESUMED", "READY"),
        ("PROPERTY_REACHED WAIT_INTERRUPTED REQUEST_BROKE", "BROKEN"),
        ("WAIT_INTERRUPTED DISMISSED", "CLOSED"),
    ],
)
def test_transitions(changes, end):
    assert after(*changes.split()) is GroupState[end]


@pytest.mark.parametrize("start", ["BROKEN", "RETIRED", "INTERRUPTED", "CLOSED"])
def test_ranks_that_are_unfit_never_run_another_test(start):
    assert GroupState.READY not in reachable_from(GroupState[start])


def test_every_state_is_reachable_and_written_down():
    assert reachable_from(GroupState.READY) == set(GroupState)
    assert all(f"\n{each.name} " in group.__doc__ for each in GroupState)


def test_a_change_that_cannot_happen_is_refused():
    with pytest.raises(RuntimeError, match="that is READY cannot be MENDED"):
        after("MENDED")


class Step:
    def __init__(self, hurried=False):
        self.clock = FakeClock()
        self.policy = WaitPolicy(hurried=hurried, clock=self.clock)

    def at(self, now, diagnosed=False, stuck=False, needed=False):
        self.clock.now = now
        evidence = SimpleNamespace(
            has_diagnosis=lambda: diagnosed,
            all_are_stuck=lambda: stuck,
            may_need_answered=lambda: needed,
        )
        return list(self.policy.actions(Deadline(100, 100), evidence))


def test_sound_ranks_are_left_alone_until_the_deadline():
    assert Step().at(99, stuck=True, needed=True) == []
    assert Step().at(101) == [Action.TIME_OUT]


def test_a_diagnosis_ends_the_step_at_once():
    assert Step().at(0, diagnosed=True) == [Action.INTERRUPT]


def test_after_a_failure_the_others_get_half_a_second_unless_they_are_stuck():
    step = Step()
    step.policy.note_failure()
    assert step.at(0.4) == []
    assert step.at(0.4, stuck=True) == [Action.INTERRUPT]
    step.policy.note_failure()  # A second one does not restart the clock.
    assert step.at(0.6) == [Action.INTERRUPT]


def test_a_failure_just_before_the_deadline_is_no_timeout():
    step = Step()
    step.at(99.9)
    step.policy.note_failure()
    assert step.at(100.1) == []


def test_after_a_skip_the_others_go_on_and_only_connections_are_cut():
    step = Step()
    step.policy.note_departure()
    assert step.at(0.05, needed=True) == step.at(50) == []
    assert step.at(50, needed=True) == [Action.CUT_ANSWERED]
    assert step.at(101) == [Action.TIME_OUT]


def test_a_hurried_step_cuts_at_once():
    step = Step(hurried=True)
    assert step.at(0, needed=True) == []
    step.policy.note_failure()
    assert step.at(0, needed=True) == [Action.CUT_ANSWERED]


def test_a_rank_that_ignores_the_interrupt_is_killed_later_if_it_is_reporting():
    step = Step()
    step.at(5)
    assert not step.policy.should_kill(is_reporting=False)
    step.policy.note_interrupt()
    for now, kills in ((5.9, [False, False]), (6.1, [True, False]), (35.1, [True, True])):
        assert step.at(now, diagnosed=True) == []
        assert [step.policy.should_kill(is_reporting=r) for r in (False, True)] == kills
