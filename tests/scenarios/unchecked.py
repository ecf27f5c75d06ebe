"""Tests that ask for a check by name. Each docstring lists the phrases of the test's failure."""

import os
import socket
import time
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_ddp import Fault, RankError
from pytest_ddp._probe.replicas import ReplicaRecorder
from pytest_ddp._state import hashing
from pytest_ddp.checks import (
    UncheckedWarning,
    assert_in_sync,
    assert_matches_single_process,
    assert_partitions,
)

pytestmark = pytest.mark.ddp(backend="gloo", check_sync=True)
unmarked = pytest.mark.ddp(check_sync=False)
accepted = pytest.mark.filterwarnings("ignore::pytest_ddp.checks.UncheckedWarning")
errors = pytest.mark.filterwarnings("error")
alone = pytest.mark.ddp(world_size=1, check_rng=True)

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


def diverge():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model.module(torch.rand(1)).backward()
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
    """check_sync compared nothing; no optimizer stepped; accept=["unchecked"]; [unchecked]"""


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
    """before optimizer step 1; [unwrapped-parameter]"""
    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_group_of_one(ddp):
    """check_sync compared nothing"""
    train(own_group())


@errors
@pytest.mark.ddp(world_size=1, check_rng=True, explore=True)
def test_world_of_one(ddp):
    train()
    compare_alone()


@errors
@alone
def test_world_of_one_in_calls(ddp_group, run_script):
    with warnings.catch_warnings(record=True) as shown:
        ddp_group.using(check_sync=True).run(lambda: (train(), compare_alone()))
        assert len(shown) == 3
        run_script("dist.init_process_group('gloo'); train()")
    assert [warning.category for warning in shown] == [UncheckedWarning] * 5


@alone
@pytest.mark.filterwarnings("error::pytest_ddp.checks.UncheckedWarning")
def test_world_of_one_with_a_filter_that_names_it(ddp):
    """UncheckedWarning: assert_in_sync compared nothing"""
    compare_alone()


@pytest.mark.xfail(raises=AssertionError)
def test_xfail_for_another_error(ddp):
    """check_sync compared nothing"""


@unmarked
@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: [parameter.grad for parameter in torch.nn.Linear(1, 1).parameters()],
        lambda: SimpleNamespace(grad=None),
        lambda: torch.nn.Linear(1, 1, device="meta"),
        lambda: torch.nn.LazyLinear(1),
    ],
)
def test_no_values(ddp, make):
    """assert_in_sync compared nothing, since every value is None or a tensor without data"""
    assert_in_sync(make())


@unmarked
def test_none_beside_values(ddp):
    assert_in_sync([None, torch.ones(1)])
    with pytest.raises(AssertionError, match="is None on rank 0"):
        assert_in_sync(torch.ones(1) if ddp.rank else None)


@unmarked
@pytest.mark.parametrize(
    "check",
    [
        lambda: assert_in_sync(torch.nn.ReLU()),
        lambda: assert_matches_single_process(
            lambda: torch.nn.Linear(1, 1), lambda m, b: m(b).mean(), torch.ones(2, 1), ignore="*"
        ),
    ],
)
def test_nothing_to_compare_is_not_swallowed(ddp_group, check):
    """to compare"""
    with pytest.raises(RankError):
        ddp_group.run(check)


@pytest.fixture
def trained(ddp):
    train()


@pytest.fixture
def diverged(ddp):
    diverge()


def test_fixture_trains(trained):
    pass


def test_fixture_diverges(diverged):
    """replicas differ"""
    train()


@pytest.mark.ddp(check_data=True)
def test_fixture_trains_unseen(trained):
    """check_data compared nothing; and no fixture"""


@pytest.fixture(scope="module")
def trained_once():
    train()


@pytest.mark.parametrize("turn", [1, 2])
def test_wide_fixture_on_ranks(ddp, trained_once, turn):
    """check_sync compared nothing; no fixture of wider scope"""


@pytest.fixture(scope="module")
def called_once(ddp_group):
    ddp_group.run(train)


@pytest.mark.parametrize("turn", [pytest.param(0, marks=unmarked), 1, 2])
def test_wide_fixture_calls(called_once, turn):
    pass


@pytest.fixture(scope="module")
def idle_once(ddp_group):
    ddp_group.using(check_sync=True).run(dist.barrier)


@unmarked
@pytest.mark.parametrize("turn", [1, 2])
def test_wide_fixture_calls_idly(idle_once, turn):
    """check_sync compared nothing; no optimizer stepped"""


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


def test_expected_failure_excuses_no_other_call(ddp_group):
    """check_sync compared nothing; no optimizer stepped"""
    with pytest.raises(RankError):
        ddp_group.run(lambda: 1 / 0)
    ddp_group.run(dist.barrier)


def test_expected_finding_is_a_comparison(ddp_group):
    with pytest.raises(RankError, match="replicas differ"):
        ddp_group.run(diverge)
    ddp_group.run(dist.barrier)


def test_unread_crash(run_script):
    """check_sync compared nothing; check=False; ZeroDivisionError"""
    run_script("1 / 0", head="", check=False)


@pytest.mark.ddp(inject=Fault("SIGKILL", step=1, rank=1))
def test_injected_crash(run_script):
    run_script("dist.init_process_group('gloo'); train()", check=False)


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
    [(ReplicaRecorder, "_add_new_parameters"), (ReplicaRecorder, "finish")],
    ids=["in a step", "at the end"],
)
def test_our_bug(ddp, monkeypatch, place):
    """a bug in pytest-ddp; KeyError: 'planted'; _probe/recorders.py"""
    monkeypatch.setattr(*place, lambda *_, **__: {}["planted"])
    train()


@pytest.mark.ddp(check_data=True)
def test_our_bug_in_a_forward_pass(ddp, monkeypatch):
    """a bug in pytest-ddp has stopped check_data; _probe/forwards.py"""
    monkeypatch.setattr(hashing, "samples_in", None)
    train()


@unmarked
def test_our_bug_beside_an_expected_error(ddp_group):
    """a bug in pytest-ddp; 'NoneType' object is not callable"""
    group = ddp_group.using(fresh=True)
    group.run(lambda: setattr(ReplicaRecorder, "finish", None))
    with pytest.raises(RankError):
        group.using(check_sync=True).run(lambda: 1 / 0)
