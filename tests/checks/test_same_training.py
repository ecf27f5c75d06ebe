"""`assert_same_training` on jobs of our own, and the file in which it keeps the first run."""

import pytest
import torch
from pytest_ddp.checks.training import storage
from pytest_ddp.checks.training.messages import StoredPiece


@pytest.mark.slow
@pytest.mark.parametrize(
    "which", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_scenarios(project, which):
    project.add("same_training").run("--ddp-strict", "-m", which).expect_all_passed()


def test_any_part_is_read_back_from_pieces_that_were_cut_another_way(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK", 12)
    first, gradient, after = torch.randn(3, 5, 6)
    pieces = []
    for start in (0, 3):
        path, own = str(tmp_path / str(start)), (slice(None), slice(start, start + 3))
        piece = StoredPiece(
            path, "w", [5, 6], [0, start], [5, 3], "float32", "float64", "", "", {}, 1
        )
        storage.write_tensor(piece, "values", 0, first[own])
        storage.write_tensor(piece, "gradient", 1, gradient[own])
        storage.write_tensor(piece, "values", 1, after[own])
        storage.write_summary(piece, 1, storage.Summary(True, 0.1, 1.0, 2.0, 3.0, 0.0))
        pieces.append(piece)
    stored = storage.StoredParameter(pieces)
    for expected, part, update in (
        (first, "values", 0),
        (gradient, "gradient", 1),
        (after, "values", 1),
    ):
        stored.copy_into(found := torch.empty(4, 4), [1, 1], part, update)
        assert torch.equal(found, expected[1:, 1:5])
    assert stored.summary(1) == (True, 0.1, 2.0, 4.0, 6.0, 0.0)
