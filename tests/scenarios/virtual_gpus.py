"""Training as it is written for GPUs, on virtual ones.

A `test_broken` fails, and its docstring lists phrases of the report. A `test_sound` passes.
"""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import tensor as dtensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from pytest_ddp import checks

pytestmark = pytest.mark.ddp(device="virtual")
FOUND_ON_IMPORT = torch.cuda.is_available()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def batch_of(rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(rank))


def train(model, batch, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()
    return optimizer


def weights_on_the_cpu():
    """Train one process on both ranks' batches, as every sound wrapper must in effect."""
    train(model := network(), torch.cat([batch_of(0), batch_of(1)]))
    return model[0].weight


@pytest.mark.skipif(not FOUND_ON_IMPORT, reason="needs CUDA")
def test_sound_gpus_are_there_on_import(ddp):
    assert ddp.device == torch.device("cuda", ddp.local_rank) == torch.ones(1).cuda().device
    assert (dist.get_backend(), torch.accelerator.current_accelerator().type) == ("nccl", "cuda")
    assert torch.cuda.is_bf16_supported()
    assert torch.cuda.max_memory_allocated() == 0 < torch.cuda.mem_get_info()[0]
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert "CUDA OOMs: 0" in torch.cuda.memory_summary()


@pytest.mark.ddp(world_size=1)
def test_sound_data_parallel():
    model = nn.DataParallel(network().cuda())
    train(model, torch.cat([batch_of(0), batch_of(1)]))
    assert model.device_ids == [0, 1]
    torch.testing.assert_close(model.module[0].weight.cpu(), weights_on_the_cpu())


@pytest.mark.ddp(check_sync=True)
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}])
def test_sound_ddp(ddp, options):
    model = DDP(network().to(ddp.local_rank), [ddp.local_rank], gradient_as_bucket_view=True)
    train(model, batch_of(ddp.rank).pin_memory(), **options)
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).device == ddp.device
    torch.testing.assert_close(model.module[0].weight.cpu(), weights_on_the_cpu())


@pytest.mark.ddp(check_sync=True)
@pytest.mark.parametrize("hook", ["fp16", "powerSGD"])
def test_sound_communication_hooks(ddp, hook):
    model = DDP(network().cuda())
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    else:
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, batch_of(ddp.rank).cuda(), train(model, batch_of(ddp.rank).cuda()))


def test_sound_zero(ddp):
    model = DDP(network().cuda())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    train(model, batch_of(ddp.rank).cuda(), optimizer).consolidate_state_dict()
    torch.testing.assert_close(model.module[0].weight.cpu(), weights_on_the_cpu())


@pytest.mark.parametrize("offload", [False, True])
def test_sound_fsdp1(ddp, offload):
    options = {"device_id": ddp.local_rank, "cpu_offload": CPUOffload(offload)}
    train(model := FullyShardedDataParallel(network(), **options), batch_of(ddp.rank))
    torch.testing.assert_close(model.state_dict()["0.weight"].cpu(), weights_on_the_cpu())


@pytest.mark.ddp(backend="cpu:gloo,cuda:nccl")
@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}])
def test_sound_fsdp2(ddp, options):
    train(model := fully_shard(network(), **options), batch_of(ddp.rank))
    assert model[0].weight.is_cuda == (not options)
    torch.testing.assert_close(model[0].weight.full_tensor().cpu(), weights_on_the_cpu())


def test_sound_fsdp2_from_the_meta_device_with_a_checkpoint(ddp, ddp_tmp_path):
    with torch.device("meta"):
        model = network()
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).to_empty(device="cuda")
    torch.manual_seed(0)
    model[0].reset_parameters()
    model[2].reset_parameters()
    assert not torch.equal(*model[0].weight.full_tensor().chunk(2))
    optimizer = train(model, batch_of(ddp.rank).cuda())
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=ddp_tmp_path)
    saved = model[0].weight.full_tensor()
    train(model, batch_of(ddp.rank).cuda(), optimizer)
    dcp.load(state, checkpoint_id=ddp_tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    assert torch.equal(model[0].weight.full_tensor(), saved)


@pytest.mark.ddp(world_size=4, init=False)
def test_sound_a_mesh_of_two_dimensions(ddp):
    dist.init_process_group("nccl", device_id=ddp.device)
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(parallelize_module(network(), mesh["tp"], plan), mesh=mesh["dp"])
    train(model, batch_of(mesh.get_local_rank("dp")).cuda())
    torch.testing.assert_close(model[0].weight.full_tensor().cpu(), weights_on_the_cpu())
    noise = dtensor.randn(
        4, 4, device_mesh=mesh, placements=[dtensor.Replicate(), dtensor.Shard(0)]
    )
    firsts = ddp.gather(noise.to_local()[0, 0].item())
    assert firsts[0] == firsts[2] != firsts[1] == firsts[3]
    dist.destroy_process_group()


def test_sound_sync_batchnorm_is_that_of_the_whole_batch(ddp):
    whole, own = (
        torch.cat([batch_of(0), batch_of(1)[:2]]).requires_grad_(),
        slice(4 * ddp.rank, 4 + 4 * ddp.rank),
    )
    plain, part = nn.BatchNorm1d(8), whole.detach()[own].cuda().requires_grad_()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
    for layer, rows in ((plain, whole), (synced, part)):
        layer(rows).pow(3).sum().backward()
    dist.all_reduce(synced.weight.grad)
    torch.testing.assert_close(synced.running_var.cpu(), plain.running_var)
    torch.testing.assert_close(part.grad.cpu(), whole.grad[own], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(synced.weight.grad.cpu(), plain.weight.grad, atol=1e-4, rtol=1e-4)


def test_sound_a_scaler_skips_an_overflow(ddp):
    model, scaler = DDP(network().cuda()), torch.amp.GradScaler(init_scale=2.0**30)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autocast("cuda"):
        loss = model(batch_of(ddp.rank).cuda()).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**29
    assert torch.equal(model.module[0].weight.cpu(), network()[0].weight)


@pytest.mark.parametrize("reentrant", [True, False])
def test_sound_recomputation_draws_the_same_mask(reentrant):
    rows = torch.ones(64, device="cuda", requires_grad=True)
    output = checkpoint(
        lambda rows: F.dropout(rows) * torch.ones(64, device="cuda"), rows, use_reentrant=reentrant
    )
    output.sum().backward()
    assert torch.equal(rows.grad, output)


def test_sound_activations_saved_on_the_cpu():
    model = network().cuda()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = model(batch_of(0).cuda()).exp().sum()
    loss.backward()
    assert model[0].weight.grad.is_cuda


def test_sound_compile_and_torchscript(ddp):
    train(model := torch.compile(DDP(network().cuda())), batch_of(ddp.rank).cuda())
    assert next(iter(model.state_dict())).startswith("_orig_mod.module.")
    assert torch.jit.script(network().cuda())(batch_of(0).cuda()).device == ddp.device


def test_sound_streams_and_events(ddp):
    side, (start, end) = torch.cuda.Stream(), [torch.cuda.Event(enable_timing=True) for _ in "ab"]
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side == torch.accelerator.current_stream()
        torch.ones(1, device="cuda").record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    assert start.elapsed_time(end) > 0


def test_sound_a_profile_has_the_cpus_events(capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(1, device="cuda").neg()
    assert "aten::neg" in [event.key for event in profile.key_averages()]
    assert "CUDA" not in capfd.readouterr().err


@pytest.mark.ddp(fresh=True)
def test_sound_objects_under_detailed_debugging(ddp):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.all_gather_object(ranks := [None, None], ddp.rank)
    assert ranks == [0, 1]


def test_sound_an_unknown_device_is_never_refused(ddp):
    kept = []
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.register_hook(kept.append)
    (weight * 2).sum().backward()
    unknown = torch.from_dlpack(torch.ones(2).numpy())
    for tensor in (kept[0], unknown):
        assert (tensor + torch.ones(2, device=tensor.device) + weight).device == ddp.device


def test_sound_the_checks_run_on_them(ddp):
    checks.assert_in_sync(DDP(network().cuda()))
    checks.assert_matches_single_process(network, lambda m, b: m(b).mean(), torch.randn(4, 8))


@pytest.mark.ddp(check_rng=True)
def test_sound_a_seed_for_each_gpu(ddp):
    model = DDP(nn.Sequential(network(), nn.Dropout()).cuda())
    torch.cuda.manual_seed(ddp.rank)
    train(model, batch_of(ddp.rank).cuda())


@pytest.mark.ddp(check_rng=True)
def test_broken_one_seed_for_all_gpus(ddp):
    """[same-dropout]"""
    model = DDP(nn.Sequential(network(), nn.Dropout()).cuda())
    torch.default_generator.manual_seed(ddp.rank)
    train(model, batch_of(ddp.rank).cuda())


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.mask = torch.ones(8)

    def forward(self, rows):
        return super().forward(rows) * self.mask


def test_broken_a_mask_that_is_no_buffer():
    """RuntimeError: Expected all tensors to be on the same device; on cpu comes from a tensor made at test_virtual_gpus.py:; must be a parameter or a buffer"""  # noqa: E501
    Masked().cuda()(batch_of(0).cuda())


def saved_by_rank_0(ddp):
    torch.save(torch.ones(2, device=ddp.device), file := io.BytesIO())
    return io.BytesIO(ddp.gather(file.getvalue())[0])


def test_broken_no_map_location(ddp):
    """rank 1 put a tensor on another rank's GPU (test_virtual_gpus.py:; [other-ranks-gpu]; cuda:0, loaded at; map_location"""  # noqa: E501
    torch.ones(2, device=ddp.device).copy_(torch.load(saved_by_rank_0(ddp)))


def test_sound_map_location(ddp):
    assert torch.load(saved_by_rank_0(ddp), map_location="cuda").device == ddp.device


@pytest.mark.ddp(accept=["other-ranks-gpu"])
def test_sound_the_finding_can_be_accepted(ddp):
    assert torch.load(saved_by_rank_0(ddp)).device.index == 0


@pytest.mark.ddp(init=False)
@pytest.mark.parametrize("call", ["all_reduce", "object", "DDP"])
def test_broken_two_ranks_on_one_gpu(call):
    """DistBackendError; Duplicate GPU; set_device(local_rank)"""
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    dist.barrier()
    if call == "all_reduce":
        dist.all_reduce(torch.ones(1).cuda())
    elif call == "object":
        dist.all_gather_object([0, 0], 0)
    else:
        DDP(network().cuda())


def test_broken_a_functional_collective_on_the_cpu():
    """No backend type associated with device type cpu, in all_reduce"""
    functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()


def test_broken_both_receive_first(ddp):
    """[deadlock]; recv"""
    dist.recv(torch.ones(1).cuda(), 1 - ddp.rank)
    dist.send(torch.ones(1).cuda(), 1 - ddp.rank)


def test_broken_both_send_more_than_nccl_buffers(ddp):
    """[deadlock]; send"""
    dist.send(torch.ones(2**21).cuda(), 1 - ddp.rank)
    dist.recv(torch.ones(2**21).cuda(), 1 - ddp.rank)


def test_broken_a_send_that_nobody_receives(ddp):
    """[unmatched-call]; send"""
    if ddp.rank == 0:
        dist.send(torch.ones(1).cuda(), 1)


def test_broken_one_rank_skips_backward(ddp):
    """[unmatched-call]; DDP backward; test_virtual_gpus.py:"""
    model = DDP(network().cuda())
    loss = model(batch_of(0).cuda()).sum()
    if ddp.rank == 0:
        loss.backward()


def test_broken_cuda_graphs():
    """virtual GPUs cannot imitate CUDA graphs, so this is no fault of the code"""
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass


def test_broken_a_group_made_by_hand():
    """virtual GPUs cannot imitate a ProcessGroupNCCL that is made by hand"""
    dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)


def test_broken_a_handle_for_native_code():
    """virtual GPUs cannot imitate native CUDA code"""
    torch.cuda.current_blas_handle()


def test_broken_an_operator_for_cuda_alone():
    """virtual GPUs cannot imitate an operator with no kernel for the CPU"""
    torch._fused_dropout(torch.ones(2).cuda(), 0.5)


@pytest.mark.ddp(device="cpu")
def test_broken_for_want_of_gpus():
    """These ranks have no GPU; --ddp-device=virtual"""
    torch.ones(1).cuda()
