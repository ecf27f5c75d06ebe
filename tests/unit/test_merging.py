"""The rules of the verdict, without processes."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_ddp._common.text import name_ranks
from pytest_ddp._protocol.encoding import decode, encode
from pytest_ddp._protocol.replies import RankOutcome, Subtest, XfailMark
from pytest_ddp._protocol.verdict import merge

STATUSES = st.sampled_from(["passed", "failed", "skipped", "xfailed", "stopped"])


@given(st.lists(st.tuples(STATUSES, st.booleans()), min_size=1, max_size=6), st.booleans())
def test_only_unanimous_passes_pass_and_own_failures_win(ranks, disconnected):
    outcomes = [
        RankOutcome(rank, status, peer_lost=lost and status == "failed")
        for rank, (status, lost) in enumerate(ranks)
    ]
    verdict = merge(outcomes, disconnected=disconnected)
    assert (verdict.status == "passed") == all(o.status == "passed" for o in outcomes)
    if any(o.status == "failed" and not o.peer_lost for o in outcomes):
        assert verdict.status == "failed"
        assert not any(cause.outcome.peer_lost for cause in verdict.causes)


def test_the_earliest_cause_leads():
    verdict = merge(
        [
            RankOutcome(0, "failed", "lost", at=1, peer_lost=True),
            RankOutcome(1, "failed", "late", at=3),
            RankOutcome(2, "failed", "early", at=2),
            RankOutcome(3, "failed", "late", at=4),
        ]
    )
    assert [cause.headline for cause in verdict.causes] == ["rank 2: early", "ranks 1, 3: late"]
    assert verdict.notes == ["rank 0: lost the connection to a peer as a result"]


def test_a_lost_peer_fails_the_test_unless_the_cut_was_ours():
    outcomes = [RankOutcome(0, "skipped"), RankOutcome(1, "failed", peer_lost=True)]
    assert merge(outcomes).status == "failed"
    assert merge(outcomes, disconnected=True).status == "skipped"


def test_rank_names():
    assert name_ranks([1]) == "rank 1"
    assert name_ranks([4, 0, 2, 3]) == "ranks 0, 2-4"


@given(st.text(), st.binary())
def test_messages_survive_the_trip(text, payload):
    outcome = RankOutcome(1, "failed", text, xfail=XfailMark(text, True), payload=payload)
    assert decode(*encode(outcome)) == outcome
    subtest = Subtest({"msg": text}, RankOutcome(0, "passed"))
    assert decode(*encode(subtest)) == subtest
