"""`@given` on ranks: one example for all, one verdict, and the smallest failing example."""

import re

import pytest

pytestmark = pytest.mark.slow

SOUND = [
    "test_same_example",
    "test_draws_between_collectives",
    "test_ranks_keep_their_own_randomness",
    "test_assume_on_one_rank",
    "test_a_fixture_holds_the_group",
    "TestOwnFixtures::test_it[1-ws2]",
    "TestOwnFixtures::test_it[1-ws3]",
    "test_driven",
    "test_expected_example",
    "test_replicas_are_watched",
    "test_properties_inside_a_test",
    "TestCounter::runTest",
    "test_the_next_test_is_sound",
]
FAILING = """
    import torch.distributed as dist
    from hypothesis import Phase, given, reproduce_failure, settings, strategies as st

    {decorator}
    @settings(print_blob=True, phases={phases})
    @given(st.integers(0, 1000))
    def test_it(ddp, number):
        assert ddp.rank == 0 or number < 37
        dist.barrier()
"""


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("properties").run("--hypothesis-show-statistics")


def test_spawned_ranks_do_the_same(project):
    chosen = "same_example or shrinks_draws"
    run = project.add("properties").run("--ddp-start-method=spawn", "-k", chosen)
    run.expect("test_same_example", "passed")
    run.expect("test_shrinks_draws", "failed", "Draw 1 (first): 3", "Draw 2 (second): 5")


def test_sound_properties_pass(run):
    for name in SOUND:
        run.expect(name, "passed")
    assert "drawn" in run.output.partition("Hypothesis Statistics")[2]


@pytest.mark.parametrize(
    ("name", "opening", "phrases"),
    [
        ("shrinks_while_peers_wait", "rank 1: assert 100 < 100", ["=[100]", "seen by rank 1"]),
        ("shrinks_draws", "rank 1: assert", ["Draw 1 (first): 3", "Draw 2 (second): 5"]),
        ("mismatch", "ranks disagree on the reduce op", ["size=5"]),
        ("replicas_diverge", "replicas differ after optimizer step 1", ["steps=1"]),
        ("crash", "rank 1: died of SIGSEGV", ["number=2", "ctypes.string_at(0)"]),
        ("exit_in_an_explicit_example", "rank 1: exited with code 0", ["number=9"]),
        ("expected_example_passes", "ranks 0-1: @example(...).xfail() expects", ["number=5"]),
        ("hang", "rank 1: timed out after 5 s", ["number=41", "time.sleep"]),
        ("a_failure_beats_a_rejection", "rank 1: KeyError: 'late'", []),
        ("fails_once", "rank", ["did not fail each time"]),
        ("a_teardown_between_examples_counts", "rank", ["assert not ['early']"]),
        ("never_satisfied", "Unsatisfiable", []),
        ("ranks_draw_differently", "rank", ["each must draw the same strategies"]),
        ("one_rank_draws_more", "rank", ["Some ranks drew more than others"]),
        ("one_rank_calls_a_property", "rank 0: called a @given function that other", []),
        ("generator", "rank", ["must return None"]),
        ("users_own_fixture", "rank", ["function-scoped fixture"]),
        ("endless", "rank", ["timed out after 1 s"]),
        ("machine", "rank 1: assert", ["state.add(amount=3)"]),
    ],
)
def test_report(run, name, opening, phrases):
    assert run.expect(f"test_{name}", "failed", *phrases).text.startswith(opening)


def test_reports_hold_the_users_frames_only(run):
    text = run["test_shrinks_while_peers_wait"].text + run["test_crash"].text
    assert "hypothesis/" not in text
    assert text.count("in test_crash") == 1
    assert "ddp=<ddp rank 1 of 2>" in text


def test_other_outcomes(run):
    run.expect("test_skip", "skipped", "not here")
    run.expect("test_xfail", "xfailed")
    run.expect("TestUnittest::test_it", "failed", "number=4")


def test_a_failure_is_replayed_from_the_database_and_from_its_blob(project):
    def run(phases, decorator=""):
        project.write("test_it.py", FAILING.format(phases=phases, decorator=decorator))
        return project.run("--hypothesis-profile=default", env={"PYTHONDONTWRITEBYTECODE": "1"})

    text = run("list(Phase)").expect("test_it", "failed", "number=37").text
    run("[Phase.reuse]").expect("test_it", "failed", "number=37")
    (decorator,) = re.findall(r"@reproduce_failure\(.*\)", text)
    run("list(Phase)", decorator).expect("test_it", "failed", "assert (1 == 0 or 37 < 37)")
