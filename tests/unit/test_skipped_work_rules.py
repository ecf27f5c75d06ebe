"""The rules that name skipped work, on made-up events and stacks."""

import pytest

from pytest_ddp._common.stacks import Frame
from pytest_ddp._rules.skipped_work import PassCounts, Position, suspects
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import DDP_BACKWARD, DDP_FORWARD, Call, GroupId

GROUP = GroupId("default", 1, (0, 1))
SOURCE = """
def train():
    for epoch in epochs:
        for batch in loader:
            loss = model(batch)  # forward
            barrier()  # before
            loss.backward()  # backward
            barrier()  # after
        barrier()  # epoch
        if rank == 0:
            barrier()  # on one rank
        if local_rank != -1:
            barrier()  # if launched
        if dist.is_initialized():
            barrier()  # if distributed
        try:
            save()
        except OSError:
            barrier()  # on an error
        rank == 0 and barrier()  # after an and
        if rank:
            return
        barrier()  # past a return
"""
MODES = {"f": "train", "n": "no_sync", "e": "eval", "g": "no_grad"}


@pytest.fixture
def at(tmp_path):
    """Return a rank's position from its passes, such as "fb fb f", and the tag of its line."""
    (path := tmp_path / "train.py").write_text(SOURCE)

    def position(passes, tag=None):
        progress, previous, numbers = PassCounts(), "", {}
        for letter in passes.replace(" ", ""):
            event = events.BackwardBegan(0)
            if letter in MODES:
                place = "train.py:5" if letter in "fn" else "eval.py:1"
                numbers[place] = numbers.get(place, 0) + 1
                mode = MODES[letter]
                event = events.ForwardBegan(
                    0, mode, place, numbers[place], True, previous == letter
                )
            progress, previous = progress.after(event), letter
        if tag is None:
            return Position(progress)
        line = 1 + [text.endswith(f"# {tag}") for text in SOURCE.splitlines()].index(True)
        via = {"forward": DDP_FORWARD, "backward": DDP_BACKWARD}.get(tag, "")
        return Position(
            progress, Call("", GROUP, stack=(Frame(str(path), line, "train"),), via=via)
        )

    return position


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (["fb"], "rank 0 ran 1, and rank 1 at least 2"),
        (["fb", "epoch"], "rank 0 ran 1, and rank 1 at least 2"),
        (["fb", "if launched"], "perhaps the ranks have different numbers of batches"),
        (["fb", "if distributed"], "rank 0 ran 1, and rank 1 at least 2"),
        (["fb", "on one rank"], None),
        (["fb", "past a return"], None),
        (["fb", "on an error"], "perhaps the ranks have different numbers of batches"),
        (["fb", "after an and"], None),
        (["fb", "after"], None),
        (["fb f"], "skipped the backward pass"),
        (["fb f", "after"], "skipped the backward pass"),
        (["fb f", "before"], None),
        (["fb f f", "forward"], "skipped the backward pass"),
        (["fb nb"], "no_sync()"),
        (["fb b"], "model.module"),
        (["fb fb"], "reached no parameter"),
        (["fb fb", "backward"], None),
        (["fb fb g", "forward"], "rank 0 evaluated the model alone, under no_grad"),
        (["fb fb e", "forward"], "rank 0 evaluated the model alone, in eval mode"),
    ],
)
def test_against_a_peer_in_its_second_backward_pass(at, own, expected):
    found = suspects({0: at(*own), 1: at("fb fb", "backward")})
    texts = ["perhaps " * (not suspect.is_proven) + suspect.cause.text for suspect in found]
    assert [
        expected in text and ("perhaps" in expected) == ("perhaps" in text) for text in texts
    ] == ([True] if expected else [])


def test_training_in_eval_mode_is_no_evaluation(at):
    (found,) = suspects({0: at("eb eb"), 1: at("eb eb e", "forward")})
    assert "rank 0 ran 2, and rank 1 at least 3" in found.cause.text


def test_ranks_that_are_alike_are_named_together(at):
    (found,) = suspects({0: at("fb"), 1: at("fb fb", "backward"), 2: at("fb")})
    assert "ranks 0, 2 ran 1" in found.cause.text


@pytest.mark.parametrize(
    ("batches", "expected"),
    [(1, "after batch 1, rank 0 made more calls than rank 1"), (0, "different numbers of batches")],
)
def test_a_peer_that_is_past_the_call_has_had_no_more_batches(at, batches, expected):
    own = at("fb", "epoch")
    peer = at("fb fb", "backward")._replace(batches_at={own.stack: batches})
    (suspect,) = suspects({0: own, 1: peer})
    assert expected in suspect.cause.text
