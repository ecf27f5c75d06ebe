"""Jobs for `assert_survives_preemption`, broken and mended. Every test here passes."""

import json
import os
import random
import re
import shutil
import signal
import sys
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp import Fault
from pytest_ddp.checks import UncheckedWarning, assert_survives_preemption

pytestmark = [
    pytest.mark.ddp(backend="gloo", timeout=120),
    pytest.mark.filterwarnings("default::pytest_ddp.checks.UncheckedWarning"),
]
DATA = torch.arange(96.0).view(24, 4).sin()
STEPS = 4


def save_atomically(state, folder):
    if dist.get_rank() == 0:
        torch.save(state, folder / "last.part")
        os.replace(folder / "last.part", folder / "last.pt")


def save_in_place(state, folder):
    if dist.get_rank() == 0:
        torch.save(state, folder / "last.pt")


def load(folder):
    return torch.load(folder / "last.pt") if (folder / "last.pt").exists() else None


def job(folder, save=save_atomically, load=load, on_sigterm=None, every=2, result=lambda: None):
    torch.manual_seed(0)
    model, rank, size = DistributedDataParallel(torch.nn.Linear(4, 1)), *whoami()
    optimizer, done = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 0
    stop = torch.zeros(())
    if on_sigterm:
        handler = (lambda *_: sys.exit(143)) if on_sigterm == "exit" else lambda *_: stop.fill_(1)
        signal.signal(signal.SIGTERM, handler)
    if state := load(folder):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state.get("optimizer") or optimizer.state_dict())
        done = state["step"]
    for step in range(done + 1, STEPS + 1):
        optimizer.zero_grad()
        model(DATA[4 * step - 4 : 4 * step][rank::size]).square().mean().backward()
        optimizer.step()
        stopping = stop.clone()
        if on_sigterm == "agree":
            dist.all_reduce(stopping)
        if step % every == 0 or (stopping and on_sigterm != "leave"):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, folder)
            dist.barrier()
        if stopping:
            sys.exit(143)
    return result()


def whoami():
    return dist.get_rank(), dist.get_world_size()


def fails(group, job, *patterns, **options):
    with pytest.raises(AssertionError, match="(?s)" + ".*".join(patterns)):
        assert_survives_preemption(group, job, **options)


def loading(change):
    return lambda folder: (state := load(folder)) and change(state)


@pytest.mark.thorough
def test_agreeing_on_sigterm(ddp_group):
    assert_survives_preemption(ddp_group, partial(job, on_sigterm="agree"))


@pytest.mark.thorough
def test_a_handler_that_only_exits_is_as_good_as_none(ddp_group):
    assert_survives_preemption(ddp_group, partial(job, on_sigterm="exit"))


@pytest.mark.parametrize("way", [pytest.param("alone", marks=pytest.mark.thorough), "leave"])
def test_each_rank_obeys_its_own_sigterm(ddp_group, way):
    headline = (
        "SIGTERM to rank 0 as step 1 ends, and to rank 1 as step 2 ends: its ranks then disag"
    )
    fails(ddp_group, partial(job, on_sigterm=way), headline, "all_reduce the flag")


@pytest.mark.thorough
def test_overwriting_the_only_checkpoint(ddp_group):
    moment = r"a kill just after rank 0 creates last.pt \(test_preemption.py:\d+\)"
    held = r"2 optimizer steps, and its folder held:\n  last.pt \(0 bytes\)"
    fails(ddp_group, partial(job, save=save_in_place), moment, held, "EOFError", "os.replace")


def test_a_half_written_file_that_is_not_empty(ddp_group):
    def load_unless_empty(folder):
        return load(folder) if any(path.stat().st_size for path in folder.iterdir()) else None

    broken = partial(job, save=save_in_place, load=load_unless_empty)
    fails(ddp_group, broken, "a kill halfway, as rank 0 writes last.pt", "started again, it fails")


@pytest.mark.thorough
def test_a_half_written_line(ddp_group):
    def save_and_log(state, folder):
        save_atomically(state, folder)
        with open(folder / f"log{dist.get_rank()}", "a") as log:
            print(json.dumps({"step": state["step"]}), file=log)

    def read_logs(folder):
        [json.loads(line) for log in folder.glob("log*") for line in log.read_text().splitlines()]
        return load(folder)

    fails(ddp_group, partial(job, save=save_and_log, load=read_logs), "halfway", "JSONDecodeError")


def test_deleting_before_saving(ddp_group):
    def save(state, folder):
        if dist.get_rank() == 0:
            (folder / "last.pt").unlink(missing_ok=True)
        save_atomically(state, folder)

    fails(ddp_group, partial(job, save=save), "it loses work that it had saved", "from step 0")


@pytest.mark.thorough
def test_a_copy_that_is_cut_short(ddp_group):
    def save(state, folder):
        if dist.get_rank() == 0:
            torch.save(state, folder / "new.pt")
            shutil.copyfile(folder / "new.pt", folder / "last.pt")

    fails(ddp_group, partial(job, save=save), "rank 0 creates last.pt", "started again, it fails")


def save_shards(state, folder, between):
    (own := folder / str(state["step"])).mkdir(exist_ok=True)
    torch.save(state, own / f"shard{dist.get_rank()}")
    between()
    if dist.get_rank() == 0:
        (own / "done").touch()


def load_shards(folder):
    latest = max(folder.glob("*/done"), default=None)
    return latest and torch.load(latest.with_name(f"shard{dist.get_rank()}"))


def test_a_mark_that_does_not_wait_for_the_other_shards(ddp_group):
    broken = partial(job, save=partial(save_shards, between=lambda: time.sleep(0.2)))
    fails(ddp_group, partial(broken, load=load_shards), "rank 1", "2/done", "FileNotFoundError")


@pytest.mark.thorough
def test_a_mark_after_a_barrier(ddp_group):
    save = partial(save_shards, between=dist.barrier)
    assert_survives_preemption(ddp_group, partial(job, save=save, load=load_shards))


def test_state_that_is_not_restored(ddp_group):
    broken = partial(job, load=loading(lambda state: state | {"optimizer": None}))
    fails(
        ddp_group, broken, "ends with other weights", r"parameter 0 \(float32\[1, 4\]\) on rank 0"
    )


@pytest.mark.thorough
def test_weights_that_are_just_past_the_tolerance(ddp_group):
    def nudged(by):
        return loading(lambda s: s | {"model": {k: v + by for k, v in s["model"].items()}})

    fails(ddp_group, partial(job, load=nudged(3e-5)), "other weights")
    assert_survives_preemption(ddp_group, partial(job, load=nudged(3e-5)), rtol=1e-3)


def test_a_step_that_is_left_out(ddp_group):
    broken = partial(job, every=1, load=loading(lambda state: state | {"step": state["step"] + 2}))
    fails(ddp_group, broken, "it leaves out 1 of its steps")


def test_a_result_that_forgets_the_steps_before(ddp_group):
    def count_saves(folder):
        saves = []
        job(folder, save=lambda *args: saves.append(save_atomically(*args)))
        return {"saves": len(saves), "ended": time.time()}

    fails(ddp_group, count_saves, "another result", "saves that rank 0 returns")


def test_never_resuming(ddp_group):
    fails(ddp_group, partial(job, load=lambda folder: None), "never resumes", "held last.p")
    fails(ddp_group, partial(job, save=lambda *_: None), "never resumes", "it wrote nothing")


def test_accepting_that_every_resume_fails(ddp_group):
    broken = partial(job, load=loading(lambda state: state["epoch"]), every=3)
    with pytest.warns(UncheckedWarning, match="take resume-fails out of accept="):
        assert_survives_preemption(ddp_group.using(world_size=1, accept=["resume-fails"]), broken)


def test_saving_only_at_the_end(ddp_group):
    with pytest.warns(UncheckedWarning, match="saves only as it ends"):
        assert_survives_preemption(ddp_group, partial(job, every=STEPS))


def test_a_job_that_differs_from_itself(ddp_group):
    def unseeded(folder):
        weight = torch.nn.Parameter(torch.tensor(random.SystemRandom().random()))
        torch.optim.SGD([weight], 0.1).step()

    fails(ddp_group, unseeded, "two whole runs of it end with different weights", "seed")


def test_a_kill_in_the_save_that_follows_sigterm(ddp_group):
    def save(state, folder):
        if state["step"] % 2:
            save_in_place(state, folder)
        else:
            save_atomically(state, folder)

    broken = partial(job, save=save, on_sigterm="agree")
    fails(ddp_group, broken, "SIGTERM as step 3 ends, and then a kill just after rank 0 creates")


@pytest.mark.thorough
def test_a_save_after_sigterm_that_is_never_read(ddp_group):
    def save(state, folder):
        if state["step"] % 2:
            torch.save(state, folder / f"interrupted{dist.get_rank()}.pt")
        else:
            save_atomically(state, folder)

    broken = partial(job, save=save, on_sigterm="agree")
    fails(ddp_group, broken, "it saves interrupted0.pt, and started again it never reads that")


def test_sorting_checkpoints_as_text(ddp_group):
    def save(state, folder):
        if dist.get_rank() == 0:
            torch.save(state, folder / "part")
            os.replace(folder / "part", folder / f"s{3 * state['step']}.pt")

    def load_last(folder):
        return (latest := max(folder.glob("*.pt"), default=None)) and torch.load(latest)

    fails(ddp_group, partial(job, save=save, load=load_last), "from s6.pt, although s12.pt")


def test_a_finished_job_may_log_before_it_returns(ddp_group):
    def logging_job(folder):
        (folder / f"log{dist.get_rank()}").write_text("start")
        if (state := load(folder)) and state["step"] == STEPS:
            torch.manual_seed(0)
            torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), 0.1)
        else:
            job(folder)

    assert_survives_preemption(ddp_group.using(world_size=1), logging_job)


def sharded_job(folder, position=lambda step, size: step):
    torch.manual_seed(0)
    model, (rank, size), done = torch.nn.Linear(4, 3), whoami(), 0
    if state := load(folder):
        model.load_state_dict(state["model"])
        done = position(state["step"], size)
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), 0.1)
    for step in range(done + 1, 4):
        optimizer.zero_grad()
        model(DATA[4 * step - 4 : 4 * step][rank::size]).square().mean().backward()
        optimizer.step()
        whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
        if step == 2:
            save_atomically({"model": whole, "step": step}, folder)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer torch")
def test_another_world_size(ddp_group):
    assert_survives_preemption(ddp_group, sharded_job, resume_world_size=1)
    broken = partial(sharded_job, position=lambda step, size: step * size // 2)
    fails(ddp_group, broken, "other weights", "took 2 of the job's 3", resume_world_size=1)


def test_bad_input(ddp_group):
    with pytest.raises(pytest.fail.Exception, match="nothing to compare"):
        assert_survives_preemption(ddp_group, lambda folder: None)
    fails(ddp_group, lambda folder: 1 / 0, "without being interrupted", "ZeroDivisionError")
    with pytest.raises(TypeError, match="a list with a script"):
        assert_survives_preemption(ddp_group, "train.py")
    with pytest.raises(FileNotFoundError, match="found no script"):
        assert_survives_preemption(ddp_group, ["absent.py", "{folder}"])
    with pytest.raises(TypeError, match="the ddp_group fixture first"):
        assert_survives_preemption(job, ddp_group)
    with pytest.raises(ValueError, match="resume_world_size"):
        assert_survives_preemption(ddp_group, job, resume_world_size=0)
    with pytest.raises(ValueError, match="rtol"):
        assert_survives_preemption(ddp_group, job, rtol=-1)
    with pytest.raises(ValueError, match="check_collectives"):
        assert_survives_preemption(ddp_group.using(check_collectives=False), job)
    with pytest.raises(ValueError, match="inject"):
        assert_survives_preemption(ddp_group.using(inject=Fault("nan", step=1)), job)


def test_independent_faults_are_all_listed_and_accepted_one_by_one(ddp_group):
    forgetful = loading(lambda state: state | {"optimizer": None})
    broken = partial(job, save=save_in_place, load=forgetful, on_sigterm="leave")
    codes = ["resume-fails", "resume-differs", "sigterm-disagreement"]
    for accepted in (0, 2):
        with pytest.raises(AssertionError) as caught:
            assert_survives_preemption(ddp_group.using(accept=codes[:accepted]), broken)
        found = re.findall(r"(?m)^the job .* \[([a-z-]+)\]$", str(caught.value))
        assert found == codes[accepted:]


def test_a_budget_says_what_it_has_left_out(ddp_group):
    hurried = ddp_group.using(budget=0.001)
    with pytest.warns(UncheckedWarning, match=r"has left out up to \d+ of \d+ kills"):
        assert_survives_preemption(hurried, job)


def test_a_link_to_the_newest_checkpoint(ddp_group):
    def save(state, folder):
        if dist.get_rank() == 0:
            (path := folder / f"step-{state['step']}").mkdir(exist_ok=True)
            torch.save(state, path / "last.pt")
            (link := folder / f"link-{os.getpid()}").symlink_to(path.name)
            link.replace(folder / "newest")

    linked = partial(job, save=save, load=lambda folder: load(folder / "newest"))
    assert_survives_preemption(ddp_group, linked)
