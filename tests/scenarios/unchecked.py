"""Tests that ask for a check by name. Each docstring lists the phrases of the test's failure."""

import os
import socket
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_ddp import Fault, RankError
from pytest_ddp._compat.torch import replicas
from pytest_ddp.checks import (
    UncheckedWarning,
    assert_in_sync,
    assert_matches_single_process,
    assert_partitions,
)
from pytest_ddp.checks.loops import keys
from pytest_ddp.checks.replicas.history_exchange import HistoryExchange
from pytest_ddp.checks.replicas.recorder import StepRecorder

pytestmark = pytest.mark.ddp(backend="gloo", check_sync=True)
unmarked = pytest.mark.ddp(check_sync=False)
accepted = pytest.mark.filterwarnings("ignore::pytest_ddp.checks.UncheckedWarning")

SCRIPT = """\
import os, posix, torch, torch.distributed as dist
def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    dist.barrier()
"""


def train(group=None):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.rand(1)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def own_group():
    return dist.new_subgroups(1)[0]


def compare_alone():
    assert_in_sync(torch.ones(1), group=own_group())


@pytest.fixture
def run_script(ddp_group, tmp_path):
    def run(body, head=SCRIPT, **arguments):
        (tmp_path / "train.py").write_text(head + body)
        ddp_group.run_script(tmp_path / "train.py", **arguments)

    return run


def test_trains(ddp):
    train()


def test_idle(ddp):
    """check_sync compared nothing; no optimizer stepped; filterwarnings"""


@accepted
def test_idle_and_accepted(ddp):
    pass


@pytest.mark.filterwarnings("ignore")
def test_idle_with_all_warnings_ignored(ddp):
    """check_sync compared nothing"""


@pytest.mark.ddp(check_sync=False, check_data=True)
def test_idle_loop(ddp):
    """check_data compared nothing; no backward pass"""


def test_models_that_begin_unlike(ddp):
    """check_sync compared nothing"""
    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_group_of_one(ddp):
    """check_sync compared nothing"""
    train(own_group())


@pytest.mark.ddp(world_size=1, check_rng=True)
def test_world_of_one(ddp):
    train()
    compare_alone()


@unmarked
def test_assertion_is_not_swallowed(ddp):
    """assert_partitions compared no shards; group="""
    with pytest.raises(AssertionError):
        assert_partitions(torch.utils.data.DataLoader(range(4)), group=own_group())


@example(True)
@settings(max_examples=1, database=None)
@given(st.just(False))
def test_one_example_trains(ddp, trains):
    if trains:
        train()


@settings(max_examples=2, database=None)
@given(st.booleans())
def test_no_example_trains(ddp, flag):
    """check_sync compared nothing"""


def test_trains_and_evaluates(ddp_group):
    ddp_group.run(train)
    ddp_group.run(dist.barrier)


def test_expected_failure(ddp_group):
    with pytest.raises(RankError):
        ddp_group.run(lambda: 1 / 0)


def test_no_call(ddp_group):
    """check_sync compared nothing; ran nothing on its ranks"""


@pytest.mark.ddp(check_sync=False, inject=Fault("nan", step=1))
def test_no_call_for_a_fault(ddp_group):
    """inject= fired no fault"""


def test_using_counts_only_its_own_calls(ddp_group):
    """check_sync compared nothing"""
    ddp_group.run(train)
    ddp_group.using(check_sync=True).run(dist.barrier)


def test_using_turns_it_off(ddp_group):
    ddp_group.using(check_sync=False).run(dist.barrier)


def test_a_call_at_size_one_excuses_no_other(ddp_group):
    """check_sync compared nothing"""
    ddp_group.using(world_size=1).run(train)
    ddp_group.run(dist.barrier)


@pytest.fixture
def call_at_teardown(ddp_group):
    yield
    ddp_group.run(dist.barrier)


def test_a_fixtures_last_call(ddp_group, call_at_teardown):
    ddp_group.run(train)


@unmarked
def test_function_is_not_swallowed(ddp_group):
    """assert_in_sync compared nothing"""
    with pytest.raises(RankError):
        ddp_group.run(lambda: (compare_alone(), 1 / 0))


@unmarked
@accepted
def test_function_accepted(ddp_group):
    with pytest.warns(UncheckedWarning, match="assert_in_sync compared nothing"):
        ddp_group.run(compare_alone)


def test_script_without_torch(run_script):
    """never imported torch"""
    run_script("print()", head="")


@pytest.mark.ddp(check_collectives=False)
def test_script_without_a_group(run_script):
    """never made a process group"""
    run_script("os._exit(0)")


def test_script_with_an_idle_group(run_script):
    """no optimizer stepped"""
    run_script("dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()")


@pytest.mark.ddp(init=False)
def test_the_host_of_the_store_ends_first(ddp):
    """replicas differ"""
    port = int(os.environ["MASTER_PORT"])
    with socket.create_server(("127.0.0.1", port)) if ddp.rank == 0 else nullcontext() as listener:
        fd = listener and listener.detach()
    store = dist.TCPStore("127.0.0.1", port, 2, not ddp.rank, master_listen_fd=fd, use_libuv=False)
    dist.init_process_group("gloo", store=store, rank=ddp.rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model.module(torch.rand(1)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5 * ddp.rank)


def test_script_whose_records_never_meet(run_script):
    """records never met"""
    run_script("dist.init_process_group('gloo'); train(); dist.get_rank() and posix._exit(0)")


@unmarked
def test_script_with_an_assertion(run_script):
    """assert_in_sync compared nothing"""
    body = """from pytest_ddp.checks import assert_in_sync
dist.init_process_group('gloo')
assert_in_sync(torch.ones(1), group=dist.new_subgroups(1)[0]); dist.barrier()"""
    run_script(body, check=False)


@pytest.mark.ddp(init=False, check_sync=False, check_collectives=True)
def test_diagnosis_that_turns_itself_off(ddp):
    """has turned off the diagnosis; not of all its ranks"""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()


@pytest.mark.ddp(check_sync=False, check_collectives=True)
def test_a_checks_world_of_one_leaves_the_diagnosis_on(ddp):
    batch = torch.arange(4.0).view(4, 1)
    assert_matches_single_process(lambda: torch.nn.Linear(1, 1), lambda m, b: m(b).mean(), batch)


@pytest.mark.parametrize(
    "place",
    [(StepRecorder, "before_step"), (HistoryExchange, "submit")],
    ids=["in a step", "at the end"],
)
def test_our_bug(ddp, monkeypatch, place):
    """a bug in pytest-ddp; KeyError: 'planted'; checks/monitor.py"""
    monkeypatch.setattr(*place, lambda *_: {}["planted"])
    train()


@pytest.mark.ddp(check_data=True)
def test_our_bug_in_a_forward_pass(ddp, monkeypatch):
    """a bug in pytest-ddp has stopped check_data; loops/forwards.py"""
    monkeypatch.setattr(keys, "samples_in", None)
    train()


@unmarked
def test_our_bug_beside_an_expected_error(ddp_group):
    """a bug in pytest-ddp; 'NoneType' object is not callable"""
    group = ddp_group.using(fresh=True)
    group.run(lambda: setattr(replicas, "live", None))
    with pytest.raises(RankError):
        group.using(check_sync=True).run(lambda: 1 / 0)
