"""Rules over the trace. A test's docstring lists the phrases of its failure; others pass."""

import contextlib
import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed import broadcast
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_ddp import Fault, RankError
from pytest_ddp.trace import Finding

check_sync, check_rng = pytest.mark.ddp(check_sync=True), pytest.mark.ddp(check_rng=True)


def train(*modules, call=None, steps=2, own_optimizers=False, reduce=lambda: None):
    groups = [list(module.parameters()) for module in modules]
    groups = groups if own_optimizers else [[p for group in groups for p in group]]
    optimizers = [torch.optim.SGD(group, 0.1) for group in groups]
    data = torch.Generator().manual_seed(dist.get_rank())
    for batch in torch.randn(steps, 2, 4, generator=data):
        (call or nn.Sequential(*modules))(batch).square().mean().backward()
        reduce()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def seeded(make):
    torch.manual_seed(0)
    return make()


def fsdp1(module, strategy=ShardingStrategy.FULL_SHARD, **options):
    return FSDP1(module, sharding_strategy=strategy, device_id=torch.device("cpu"), **options)


# Parameters outside the wrapper.


@check_sync
@pytest.mark.parametrize("own_optimizers", [False, True])
@pytest.mark.parametrize("begins_equal", [False, True])
@pytest.mark.parametrize("wrap", [DDP, fsdp1, fully_shard, lambda module: module])
def test_head_outside_the_wrapper(ddp, wrap, begins_equal, own_optimizers):
    """replicas differ; [unwrapped-parameter]; local_parameters="""
    body = wrap(seeded(lambda: nn.Linear(4, 4)))
    torch.manual_seed(0 if begins_equal else ddp.rank)
    train(body, nn.Linear(4, 1), own_optimizers=own_optimizers)


@check_sync
@pytest.mark.parametrize("wrap", [DDP, fsdp1, fully_shard])
def test_head_that_is_reduced_by_hand(ddp, wrap):
    body, head = wrap(seeded(lambda: nn.Linear(4, 4))), seeded(lambda: nn.Linear(4, 1))
    train(body, head, reduce=lambda: [dist.all_reduce(p.grad) for p in head.parameters()])


@check_sync
def test_reduced_by_hand_but_never_broadcast(ddp):
    """before optimizer step 1; [unwrapped-parameter]"""
    model = nn.Linear(4, 1)
    train(model, reduce=lambda: [dist.all_reduce(p.grad) for p in model.parameters()])


@check_sync
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_replicas_start_apart(ddp, use_orig_params):
    """before optimizer step 1; [replicas-differ]; sync_module_states"""
    train(fsdp1(nn.Linear(4, 1), ShardingStrategy.NO_SHARD, use_orig_params=use_orig_params))


@check_sync
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_replicas_agree(ddp, use_orig_params):
    model = seeded(lambda: nn.Linear(4, 1))
    train(fsdp1(model, ShardingStrategy.NO_SHARD, use_orig_params=use_orig_params))


@check_sync
def test_module_that_fsdp1_ignores(ddp):
    """1.weight; [unwrapped-parameter]"""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    train(fsdp1(model, ignored_modules=[model[1]]))


@check_sync
def test_two_faults_in_two_models(ddp):
    """[replicas-differ]; [unwrapped-parameter]"""
    train(DDP(nn.Linear(4, 4)).module, nn.Linear(4, 1))


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        dist.all_to_all_single(output := torch.empty_like(rows), rows.contiguous())
        return output

    @staticmethod
    def backward(context, gradient):
        return Exchange.forward(context, gradient)


@check_sync
@pytest.mark.parametrize("own_optimizers", [False, True])
def test_experts(ddp, own_optimizers):
    trunk, expert = DDP(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4))
    nn.init.zeros_(expert[0].bias)
    train(
        trunk,
        expert,
        call=lambda x: expert(Exchange.apply(trunk(x))),
        own_optimizers=own_optimizers,
    )


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(4, 4)

    def forward(self, rows):
        return Exchange.apply(self.expert(Exchange.apply(rows)))


@check_sync
def test_experts_excuse_no_head(ddp):
    """parameter weight (number 4) differs; [unwrapped-parameter]"""
    modules = DDP(nn.Linear(4, 4)), Mixture(), nn.Linear(4, 1)
    train(*modules, call=lambda batch: modules[2](modules[1](modules[0](batch))))


@check_sync
def test_gathered_outputs_excuse_no_parameter_whose_gradient_is_reduced(ddp):
    """[unwrapped-parameter]"""
    model = nn.Linear(4, 4)

    def gathered(batch):
        dist.all_gather([torch.empty(2, 4), torch.empty(2, 4)], output := model(batch))
        return output

    train(
        model, call=gathered, reduce=lambda: [dist.all_reduce(p.grad) for p in model.parameters()]
    )


@pytest.mark.ddp(check_sync=True, accept=["unchecked"])
def test_pipeline_stages(ddp):
    stage = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))

    def forward(batch):
        if ddp.rank:
            dist.recv(batch, 0)
            return stage(batch)
        dist.send(output := stage(batch), 1)
        return output

    train(stage, call=forward)


@check_sync
def test_temperature_that_is_a_plain_tensor(ddp):
    """[unwrapped-parameter]"""
    model, temperature = DDP(nn.Linear(4, 1)), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
    (model(torch.randn(4)) * temperature).backward()
    optimizer.step()


@check_sync
def test_each_rank_updates_its_own_part_and_keeps_it(ddp):
    """update different parameters; [replicas-differ]"""
    model = DDP(nn.Linear(4, 1))
    model(torch.randn(4)).backward()
    torch.optim.SGD(list(model.parameters())[ddp.rank :: 2], 0.1).step()


@pytest.mark.ddp(check_sync=True, local_parameters=["1.*"])
def test_parameters_that_are_declared_local(ddp):
    train(nn.Sequential(DDP(nn.Linear(4, 4)), nn.Linear(4, 1)))


@pytest.mark.ddp(check_sync=True, local_parameters=["1.*"])
def test_declaring_one_local_hides_no_other(ddp):
    """2.weight; [unwrapped-parameter]"""
    train(nn.Sequential(DDP(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 1)))


@check_sync
def test_parameters_that_ddp_was_told_to_ignore(ddp):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
    train(DDP(model))


@check_sync
def test_a_gathered_loss_excuses_no_head(ddp):
    """[unwrapped-parameter]"""
    body, head = DDP(nn.Linear(4, 4)), nn.Linear(4, 4)

    def contrast(batch):
        features = head(body(batch))
        dist.all_gather(others := [torch.empty(2, 4), torch.empty(2, 4)], features)
        return features @ torch.cat(others).T

    train(body, head, call=contrast)


@check_sync
def test_one_rank_changes_a_weight_between_idle_steps(ddp):
    """before optimizer step 10; bias; changed outside the optimizer"""
    model = DDP(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        optimizer.zero_grad(set_to_none=False)
        if step % 6 == 0:
            model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        if step == 8 and ddp.rank == 1:
            model.module.bias.data += 1


@pytest.mark.parametrize("slow_rank", [0, 1])
@pytest.mark.ddp(init=False, check_sync=True)
def test_store_of_its_own(ddp, ddp_tmp_path, slow_rank):
    """[replicas-differ]"""
    port, limit = ddp_tmp_path / "port", datetime.timedelta(seconds=60)
    if ddp.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, 2, True, limit, wait_for_workers=False)
        (ddp_tmp_path / "draft").write_text(str(store.port))
        os.replace(ddp_tmp_path / "draft", port)
    else:
        while not port.exists():
            time.sleep(0.01)
        store = dist.TCPStore("127.0.0.1", int(port.read_text()), 2, False, limit)
    dist.init_process_group("gloo", store=store, rank=ddp.rank, world_size=2)
    train(DDP(nn.Linear(4, 1)).module)
    dist.barrier()
    dist.destroy_process_group()
    del store
    time.sleep(0.2 * (ddp.rank == slow_rank))


@pytest.mark.ddp(check_sync=True, check_collectives=False)
def test_without_the_diagnosis(ddp):
    """[replicas-differ]"""
    train(DDP(nn.Linear(4, 1)).module)


# A broadcast or a reduction, however it is spelled.


def denoise(share, group=None):
    model = DDP(seeded(lambda: nn.Linear(4, 4)), process_group=group)
    train(model, call=lambda batch: model(batch + share(torch.randn_like(batch))), steps=3)


def in_place(collective):
    return lambda noise: (collective(noise), noise)[1]


def as_object(noise):
    dist.broadcast_object_list(box := [noise], 0)
    return box[0]


SPELLINGS = {
    "imported": in_place(lambda noise: broadcast(noise, 0)),
    "keywords": in_place(lambda noise: dist.broadcast(tensor=noise, src=0)),
    "async": in_place(lambda noise: dist.broadcast(noise, 0, async_op=True).wait()),
    "method": in_place(lambda noise: dist.group.WORLD.broadcast([noise]).wait()),
    "functional": lambda noise: funcol.broadcast(noise, 0, dist.group.WORLD),
    "scaled": lambda noise: in_place(lambda t: broadcast(t, 0))(0.1 * noise),
    "mask": lambda noise: in_place(lambda t: broadcast(t, 0))((noise > noise.median()).float()),
    "object": as_object,
}


@check_rng
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_noise_that_is_broadcast(ddp, spelling):
    denoise(SPELLINGS[spelling])


@check_rng
def test_something_else_is_broadcast(ddp):
    """[same-noise]"""
    denoise(in_place(lambda noise: broadcast(torch.arange(8.0).view(2, 4), 0)))


@check_rng
def test_noise_is_only_reduced_for_a_log(ddp):
    """[same-noise]"""
    denoise(in_place(lambda noise: dist.all_reduce(noise.clone())))


@pytest.mark.ddp(check_rng=True, world_size=4)
def test_noise_is_broadcast_to_other_ranks_than_those_that_share_the_model(ddp):
    """ranks 0 and 2; [same-noise]"""
    pair, _ = dist.new_subgroups(2)
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    denoise(in_place(lambda noise: broadcast(noise, ddp.rank // 2 * 2, pair)), across)


@pytest.mark.ddp(check_data=True, seed="same")
def test_reduction_on_a_group_of_its_own(ddp):
    """[same-samples]"""
    model, group = nn.Linear(4, 1), dist.new_group()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(2, 8, 4):
        model(batch).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=group)
        optimizer.step()


# One meaning of a step. Each loop calls `ended` after each of its three steps.


def loop(ended, optimizers, model, before=lambda: None):
    before()
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
        for optimizer in optimizers:
            optimizer()
        model.zero_grad()
        ended()


def two_layers():
    return DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))


def after_get_state_dict(ended):
    optimizer = torch.optim.AdamW((model := two_layers()).parameters())
    model(torch.ones(4)).backward()
    model.zero_grad()
    loop(ended, [optimizer.step], model, lambda: get_state_dict(model, optimizer))


def after_a_step_that_raises(ended):
    optimizer = torch.optim.AdamW((model := two_layers()).parameters())
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    loop(ended, [optimizer.step], model)


def warm_up_from_zero(ended):
    model = fully_shard(nn.Linear(4, 1))  # Rank 1's shards are empty.
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    loop(ended, [optimizer.step, schedule.step], model)


def two_optimizers(ended):
    model = two_layers()
    loop(ended, [torch.optim.SGD(layer.parameters(), 0.1).step for layer in model.module], model)


def zero(ended):
    model = two_layers()
    loop(ended, [ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step], model)


def a_call_for_each_group(ended):
    model = two_layers()
    optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model.module], 0.1)

    def step():
        groups = optimizer.param_groups
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups

    loop(ended, [step], model)


def gan(ended):
    generator, critic = DDP(nn.Linear(4, 4)), DDP(nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (critic, generator)]
    for _ in range(3):
        for optimizer in optimizers:
            critic(generator(torch.randn(2, 4))).sum().backward()
            optimizer.step()
        ended()


def a_new_model_for_each_step(ended):
    for _ in range(3):
        train(DDP(nn.Linear(4, 1)), steps=1)
        ended()


def a_spare_optimizer(ended):
    model = two_layers()
    first, _spare = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    loop(ended, [first.step], model)


def a_fused_step_that_the_scaler_cancels(ended):
    model, scaler = two_layers(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for factor in (float("inf"), 1, 1, 1):
        model.zero_grad()
        scaler.scale(model(torch.ones(4)) * factor / 1000).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            ended()


LOOPS = [
    after_get_state_dict, after_a_step_that_raises, warm_up_from_zero, two_optimizers, zero,
    a_call_for_each_group, gan, a_new_model_for_each_step, a_spare_optimizer,
    a_fused_step_that_the_scaler_cancels,
]  # fmt: skip


def three_steps(trace):
    for rank in trace.ranks:
        assert [step.number for step in rank.steps] == [1, 2, 3]


def signals_by_step(run):
    signals, seen = [], []
    signal.signal(signal.SIGUSR1, lambda *_: signals.append(True))
    run(lambda: seen.append(len(signals)))
    return seen


@pytest.mark.parametrize("run", LOOPS)
def test_a_step_has_one_meaning(ddp_group, run):
    faults = [Fault("SIGUSR1", step=step) for step in (1, 2, 3)]
    group = ddp_group.using(rules=[three_steps], inject=faults)
    assert group.run(signals_by_step, run) == [[1, 2, 3]] * 2


@pytest.mark.ddp(inject=Fault("nan", step=2))
def test_a_bad_number_in_a_step_after_one_that_an_optimizer_sat_out(ddp):
    critic, generator = DDP(nn.Linear(4, 1)), DDP(nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (critic, generator)]
    loop(lambda: None, [optimizers[0].step], critic)
    assert critic.module.weight.isnan().any()


# Rules of the user's own, and findings that a test accepts.


def one_all_reduce(trace):
    for rank in trace.ranks:
        for step in rank.steps:
            if (count := sum(call.name == "all_reduce" for call in step.collectives)) > 1:
                yield Finding("extra-all-reduce", f"step {step.number} reduces {count} times")


def accumulate(no_sync=True, dropout=0.0, data_seed=None):
    dist.all_reduce(torch.ones(1))  # It only sets training up.
    model = DDP(seeded(lambda: nn.Sequential(nn.Dropout(dropout), nn.Linear(16, 1))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(dist.get_rank() if data_seed is None else data_seed)
    for first, second in torch.randn(3, 2, 4, 16, generator=data):
        with model.no_sync() if no_sync else contextlib.nullcontext():
            model(first).square().mean().backward()
        model(second).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


with_rule = pytest.mark.ddp(rules=[one_all_reduce])


@with_rule
def test_rule_holds(ddp):
    accumulate()


@with_rule
@pytest.mark.parametrize("_", [0, pytest.param(1, marks=pytest.mark.ddp(check_collectives=False))])
def test_rule_is_broken(ddp, _):
    """step 1 reduces 2 times [extra-all-reduce]; step 3 reduces 2 times"""
    accumulate(no_sync=False)


@pytest.mark.ddp(rules=[one_all_reduce], accept=["extra-all-reduce"])
def test_own_code_is_accepted(ddp):
    accumulate(no_sync=False)


@with_rule
def test_rule_sees_no_step(ddp):
    """one_all_reduce reads the steps; [unchecked]"""
    dist.barrier()


@with_rule
@settings(max_examples=5, derandomize=True, database=None)
@given(st.booleans())
def test_rule_on_each_example(ddp, no_sync):
    """[extra-all-reduce]; no_sync=False"""
    accumulate(no_sync)


@pytest.mark.ddp(rules=[three_steps])
@settings(max_examples=2, derandomize=True, database=None)
@given(st.booleans())
def test_the_body_around_examples_is_not_judged(ddp, no_sync):
    accumulate(no_sync)


def test_a_broken_rule_is_no_rank_error(ddp_group):
    """raised ZeroDivisionError; [rule-raised]"""
    with pytest.raises(RankError):
        ddp_group.using(rules=[lambda trace: 1 / 0]).run(accumulate)


def test_rule_on_a_script(ddp_group, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))\n"
        "model(torch.ones(4)).backward()\n"
        "dist.all_reduce(torch.ones(1))\n"
        "torch.optim.SGD(model.parameters(), 0.1).step()\n"
    )
    with pytest.raises(RankError, match=r"step 1 reduces 2 times \[extra-all-reduce\]"):
        ddp_group.using(rules=[one_all_reduce]).run_script(script)


def test_what_a_rule_sees(ddp_group, tmp_path):
    def job():
        accumulate()
        (tmp_path / f"{dist.get_rank()}.txt").write_text("done")

    traces = []
    ddp_group.using(rules=[traces.append]).run(job)
    rank = traces[0].ranks[1]
    assert [step.learning_rates for step in rank.steps] == [[0.1]] * 3
    assert [batch.shapes for batch in rank.steps[0].batches] == [((4, 16),)] * 2
    (call,) = rank.steps[0].collectives
    assert (call.name, call.via, call.group, call.shapes) == (
        "all_reduce",
        "DDP backward",
        (0, 1),
        ((17,),),
    )
    assert rank.collectives[0].shapes == ((1,),)
    assert {access.path for access in rank.files} == {str(tmp_path / "1.txt")}


@pytest.mark.ddp(check_data=True, check_rng=True)
def test_all_findings_are_listed(ddp):
    """[same-samples]; [same-dropout]"""
    accumulate(dropout=0.5, data_seed=0)


@pytest.mark.ddp(check_data=True, check_rng=True, accept=["same-dropout"])
def test_accepted_finding(ddp):
    accumulate(dropout=0.5)


@pytest.mark.ddp(check_data=True, check_rng=True, accept=["same-dropout"])
def test_accepting_one_hides_no_other(ddp):
    """[same-samples]"""
    accumulate(dropout=0.5, data_seed=0)


@check_rng
def test_a_finding_beside_a_deadlock(ddp):
    """left the test; [same-dropout]"""
    accumulate(dropout=0.5)
    if ddp.rank == 0:
        dist.barrier()


@pytest.mark.ddp(check_sync=True, accept="unchecked")
def test_accepting_that_nothing_was_compared(ddp):
    pass
