"""A test that fails with an error that the suite knows is told the cause and the remedy."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("known_errors").run()


@pytest.mark.parametrize(
    ("name", "cause", "link"),
    [
        ("ready_twice", "the gradient of block.", "pytorch-lightning/issues/14533"),
        ("ready_twice_driven", "the gradient of block.", "pytorch-lightning/issues/14533"),
        ("unused", "gave spare.weight no gradient", "pytorch/issues/112152"),
        ("gather", "such as a plain number", "pytorch-lightning/issues/1861"),
        ("prefix", "`module.` and `_orig_mod.`", "pytorch-image-models/pull/2003"),
        ("pipe", "wandb service has died", "neuralangelo/issues/84"),
        ("watch_twice", "leaves the mark", "wandb/issues/847"),
        ("watch_and_save", "cannot be pickled", "wandb/issues/847"),
        ("runs", "took themselves for rank 0", "pytorch-lightning/pull/11406"),
    ],
)
def test_two_lines(run, name, cause, link):
    lines = run.expect(f"test_{name}", "failed").text.splitlines()
    (start,) = (number for number, line in enumerate(lines) if line.startswith("Known cause: "))
    assert cause in lines[start]
    assert lines[start + 1].startswith("Remedy: ")
    assert lines[start + 1].endswith(link)


@pytest.mark.parametrize("name", ["test_lookalike", "test_lookalike_on_ranks"])
def test_the_same_error_from_elsewhere_gets_none(run, name):
    assert "Known cause" not in run.expect(name, "failed").text


def test_check_sync_by_marker_or_option(run, project):
    run.expect("test_check_sync", "failed", "replicas differ after optimizer step 1")
    run.expect("test_unchanged", "passed")
    again = project.add("known_errors").run("--ddp-check-sync", "-k", "unchanged")
    again.expect("test_unchanged", "failed", "parameter weight differs by up to")
