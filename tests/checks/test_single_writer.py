"""`assert_single_writer`, with each way of writing a file that it can see."""

import shutil
import subprocess
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from pytest_ddp.checks import assert_single_writer

pytestmark = pytest.mark.ddp(backend="gloo")


def save_safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"x": torch.ones(1)}, path)


def save_atomically(path):
    draft = path.parent.parent / f"draft-{dist.get_rank()}"
    draft.write_text("weights")
    draft.replace(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(1, path),
        lambda p: p.write_text(""),
        save_atomically,
        save_safetensors,
        lambda path: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(path)),
    ],
)
@pytest.mark.parametrize("checked", ["out", "out/model.pt"])
def test_writers(ddp, ddp_tmp_path, write, checked):
    path = ddp_tmp_path / "out" / "model.pt"
    with assert_single_writer(ddp_tmp_path / checked):
        path.parent.mkdir(exist_ok=True)
        if ddp.rank == 1:
            write(path)
        dist.barrier()
        path.read_bytes()
    both = pytest.raises(AssertionError, match=r"ranks 0-1 wrote to .*model\.pt by ranks 0-1")
    with both, assert_single_writer(ddp_tmp_path / checked):
        write(path)


def test_a_log_that_was_open_before(ddp, ddp_tmp_path):
    with (ddp_tmp_path / f"{ddp.rank}.log").open("w") as log, assert_single_writer(ddp_tmp_path):
        log.write("step 1" if ddp.rank == 0 else "")
        log.flush()


def test_a_file_for_each_rank(ddp_tmp_path):
    with assert_single_writer(ddp_tmp_path, per_file=True):
        dcp.save({"x": torch.ones(1)}, checkpoint_id=ddp_tmp_path / "first")
    with pytest.raises(AssertionError, match="per_file=True"), assert_single_writer(ddp_tmp_path):
        dcp.save({"x": torch.ones(1)}, checkpoint_id=ddp_tmp_path / "second")


def test_no_writer_and_an_unknown_one(ddp_tmp_path):
    with pytest.raises(AssertionError, match="no rank wrote"), assert_single_writer(ddp_tmp_path):
        pass
    with pytest.raises(AssertionError, match="cannot tell"), assert_single_writer(ddp_tmp_path):
        subprocess.run(["touch", ddp_tmp_path / "log"], check=True, timeout=60)


@pytest.fixture
def old_checkpoint(ddp, ddp_tmp_path):
    folder = ddp_tmp_path / "out" / "step-1"
    if ddp.rank == 0:
        folder.mkdir(parents=True)
        (folder / "model.pt").write_text("")
    dist.barrier()
    return folder


@pytest.mark.parametrize("remover", [0, 1])
@pytest.mark.parametrize(
    "remove",
    [
        shutil.rmtree,
        lambda folder: (folder / "model.pt").unlink(),
        lambda folder: folder.rename(folder.parents[1] / "elsewhere"),
        lambda folder: (folder.parent / "latest").symlink_to(folder),
    ],
)
def test_deletes_and_renames_count(ddp, old_checkpoint, remove, remover):
    outcome = pytest.raises(AssertionError, match="ranks 0-1 wrote") if remover else nullcontext()
    with outcome, assert_single_writer(old_checkpoint.parent):
        if ddp.rank == 0:
            (old_checkpoint.parent / "step-2.pt").write_text("")
        if ddp.rank == remover:
            remove(old_checkpoint)


def test_a_delete_counts_for_the_rank_that_came_second_too(ddp, old_checkpoint):
    with assert_single_writer(old_checkpoint.parent):
        (old_checkpoint / "never-there.pt").unlink(missing_ok=True)
        if ddp.rank == 0:
            (old_checkpoint / "other.pt").write_text("")

    def remove_in_turn():
        for rank in (0, 1):
            if ddp.rank == rank:
                shutil.rmtree(old_checkpoint, ignore_errors=True)
            dist.barrier()

    both = pytest.raises(AssertionError, match="ranks 0-1 deleted")
    with both, assert_single_writer(old_checkpoint.parent):
        remove_in_turn()


def test_a_link_that_leads_out_of_the_folder(ddp, old_checkpoint):
    watched = old_checkpoint.parents[1] / "watched"
    if ddp.rank == 0:
        watched.mkdir()
        (watched / "link").symlink_to(old_checkpoint)
    with pytest.raises(AssertionError, match="ranks 0-1 wrote"), assert_single_writer(watched):
        torch.save(1, watched / "link" / "model.pt")
