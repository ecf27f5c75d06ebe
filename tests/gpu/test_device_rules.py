"""What GPUs and NCCL accept and refuse, as one table.

It skips without GPUs. `test_virtual_gpus.py` runs it on virtual ones and `.ci/gpu` on real ones, so
a row that fails there shows where the two differ. A row is code, and either the value that it must
give or the error that it must raise. No row leaves a real GPU or a communicator unusable.
"""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.ddp(backend="nccl", world_size=2, accept=["other-ranks-gpu"])


class Raises(NamedTuple):
    kind: type
    text: str


MIXED = Raises(RuntimeError, "same device")
NO_CPU = Raises(RuntimeError, "device type cpu")


def gpu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def cpu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def other_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("this row needs two GPUs")
    return torch.device("cuda", 1 - torch.cuda.current_device())


def where(*tensors):
    """Name the devices, with "own" for this rank's GPU."""
    own = torch.device("cuda", torch.cuda.current_device())
    return " ".join("own" if t.device == own else t.device.type for t in tensors)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def saved_and_loaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def autocast_dtypes(function, dtype=torch.bfloat16):
    with torch.autocast("cuda", dtype):
        return function(gpu(2, 4), gpu(2, 4, dtype=torch.bfloat16)).dtype


def gradient_devices():
    weight = cpu(2).requires_grad_()
    moved, seen = weight.cuda(), []
    moved.register_hook(lambda grad: seen.append(grad * gpu(2)))
    moved.sum().backward()
    return where(weight.grad, *seen)


def assign(target, index, value):
    target[index] = value
    return where(target)


def changed_after(make):
    """Say whether a change of the result shows in the source."""
    source = gpu(2)
    make(source).add_(1)
    return bool(source[0] == 2)


def draws(seed_cpu, seed_gpu):
    torch.manual_seed(seed_cpu)
    torch.cuda.manual_seed(seed_gpu)
    return torch.rand(4).tolist(), torch.rand(4, device="cuda").tolist()


def gpu_draw_spares_the_cpu():
    before = torch.get_rng_state()
    F.dropout(gpu(64))
    return torch.equal(before, torch.get_rng_state())


def state_gives_the_same_draw():
    state, first = torch.cuda.get_rng_state(), torch.randn(4, device="cuda")
    F.dropout(gpu(4), training=False)
    second = torch.randn(4, device="cuda")
    torch.cuda.set_rng_state(state)
    again = [torch.randn(4, device="cuda") for _ in range(2)]
    return torch.equal(torch.cat([first, second]), torch.cat(again)), torch.equal(first, second)


def with_default_device():
    with torch.device("cuda"):
        layer = nn.Linear(2, 2)
    torch.set_default_device("cuda")
    return where(layer.weight, torch.arange(2), torch.zeros(1, device="cpu"))


def packed_lstm(lengths):
    packed = rnn.pack_padded_sequence(gpu(3, 2, 4), lengths)
    return where(*rnn.pad_packed_sequence(nn.LSTM(4, 4).cuda()(packed)[0]))


def first_batch(collate, **options):
    options |= {"multiprocessing_context": "fork"} if options.get("num_workers") else {}
    return next(iter(DataLoader([cpu(2)], collate_fn=collate, **options)))


def step_after_moving():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(cpu(2)).sum().backward()
    optimizer.step()
    model.cuda()
    optimizer.step()


def reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def summed_bools():
    dist.all_reduce(flags := gpu(1, dtype=torch.bool))
    return flags.view(torch.uint8).tolist()


def gathered_unevenly():
    parts = [gpu(1), gpu(3)]
    dist.all_gather(parts, gpu(1 + 2 * dist.get_rank()) * dist.get_rank())
    return torch.cat(parts).tolist()


def gathered_as_a_stack():
    dist.all_gather_into_tensor(stack := gpu(2, 3), gpu(3) * dist.get_rank())
    return stack[:, 0].tolist()


def written_past_autograd():
    weight, rows = gpu(2).requires_grad_(), gpu(4).requires_grad_()
    dist.reduce_scatter_tensor(weight, rows)
    dist.all_reduce(weight, ReduceOp.AVG)
    dist.all_gather_into_tensor(rows, weight)
    return rows.tolist()


def exchanged_unevenly():
    rank = dist.get_rank()
    dist.all_to_all(taken := [gpu(1 + rank), gpu(1 + rank)], [gpu(1) * rank, gpu(2) * rank])
    return [part[0].item() for part in taken]


def both_send_first(send_tag=0):
    peer = 1 - dist.get_rank()
    for source in (0, 1):  # The first message each way connects the two, and is not buffered.
        (dist.recv if source == peer else dist.send)(gpu(1), peer)
    dist.send(gpu(1) * peer, peer, tag=send_tag)
    dist.recv(taken := gpu(1), peer)
    return taken.item() == dist.get_rank()


def swapped_in_a_batch(peer=None):
    rank = dist.get_rank()
    peer, taken = 1 - rank if peer is None else peer, gpu(1)
    ops = [dist.P2POp(dist.irecv, taken, peer), dist.P2POp(dist.isend, gpu(1) * 7, peer)]
    (work,) = dist.batch_isend_irecv(ops)
    work.wait()
    return taken.item()


def work_dropped_and_waited_twice():
    if dist.get_rank() == 0:
        dist.isend(gpu(1) * 5, 1)
        return 5
    work = dist.irecv(taken := gpu(1), 0)
    work.wait()
    work.wait()
    return taken.item()


def objects_keep_their_gpu():
    dist.all_gather_object(found := [None, None], gpu(1))
    dist.all_gather_object(indices := [None, None], torch.cuda.current_device())
    return [tensor.device.index for tensor in found] == indices


RULES = {
    # Where a tensor is.
    "a bare index is a GPU": (lambda: torch.device(0).type, "cuda"),
    "results stay": (lambda: where(gpu(2) * 2, gpu(2, 2).T, gpu(2).max(0).indices), "own own own"),
    "like follows": (lambda: where(torch.zeros_like(gpu(2)), gpu(2).new_zeros(1)), "own own"),
    "factories do not": (
        lambda: where(torch.arange(gpu().long()), torch.tensor([gpu()])),
        "cpu cpu",
    ),
    "to another tensor": (lambda: where(cpu(2).to(gpu(1)), gpu(2).type_as(cpu(1))), "own cpu"),
    "type names": (lambda: cpu(1).type(torch.cuda.HalfTensor).type(), "torch.cuda.HalfTensor"),
    "typed constructors": (lambda: where(torch.cuda.LongTensor([1])), "own"),
    "a type's instances": (lambda: isinstance(gpu(1), torch.FloatTensor), False),
    "a default device": (with_default_device, "own own cpu"),
    "deepcopy": (lambda: where(*copy.deepcopy([nn.Parameter(gpu(1)), gpu(1)])), "own own"),
    "sparse": (lambda: where(gpu(2, 2).to_sparse(), cpu(2).to_sparse().cuda()), "own own"),
    "jagged": (lambda: where(torch.nested.nested_tensor([gpu(2)], layout=torch.jagged)), "own"),
    "vmap": (lambda: where(torch.vmap(lambda row: row + row.new_ones(2))(gpu(3, 2))), "own"),
    "batched gradients": (
        lambda: where(torch.autograd.functional.jacobian(torch.sin, gpu(2), vectorize=True)),
        "own",
    ),
    "gradients": (gradient_devices, "cpu own"),
    "repr": (lambda: repr(gpu(1)).replace(str(gpu().device), "own"), "tensor([1.], device='own')"),
    "format": (lambda: f"{gpu(1)} {gpu():.1f}" == repr(gpu(1)) + " 1.0", True),
    "a thread starts on GPU 0": (lambda: in_thread(torch.cuda.current_device), 0),
    "a bad ordinal": (lambda: torch.cuda.set_device(63), Raises(RuntimeError, "device ordinal")),
    # Moves.
    "to the CPU is a copy": (lambda: changed_after(lambda tensor: tensor.cpu()), False),
    "to its own GPU is none": (lambda: changed_after(lambda tensor: tensor.cuda()), True),
    "a moved parameter is no leaf": (lambda: nn.Parameter(cpu(1)).cuda().is_leaf, False),
    "numpy": (lambda: gpu(2).numpy(), Raises(TypeError, "host memory first")),
    "asarray": (lambda: np.asarray(gpu(2)), Raises(TypeError, "host memory first")),
    "item and tolist": (lambda: [gpu().item(), gpu(1).tolist()], [1, [1]]),
    "pinning": (lambda: cpu(1).pin_memory().is_pinned(), True),
    "pinning on a GPU": (lambda: gpu(1).pin_memory(), Raises(RuntimeError, "cannot pin")),
    "a checkpoint remembers": (lambda: where(saved_and_loaded(gpu(1))), "own"),
    "map_location": (lambda: where(saved_and_loaded(gpu(1), map_location="cpu")), "cpu"),
    "pickle remembers": (lambda: where(pickle.loads(pickle.dumps(gpu(1)))), "own"),
    "a checkpoint of more GPUs": (
        lambda: saved_and_loaded(gpu(1), map_location="cuda:63"),
        Raises(RuntimeError, "Attempting to deserialize"),
    ),
    # Mixtures.
    "GPU and CPU": (lambda: gpu(2) + cpu(2), MIXED),
    "two GPUs": (lambda: gpu(2) + cpu(2).to(other_gpu()), MIXED),
    "a CPU scalar": (lambda: where(gpu(2) * cpu(), cpu() * gpu(2)), "own own"),
    "a CPU tensor of one element": (lambda: gpu(2) * cpu(1), MIXED),
    "a CPU scalar as the output": (lambda: cpu().add_(gpu()), MIXED),
    "a GPU scalar": (lambda: cpu(2) * gpu(), MIXED),
    "another GPU's scalar": (lambda: gpu(2) * cpu().to(other_gpu()), MIXED),
    "stacked scalars": (lambda: torch.stack([gpu(), cpu()]), MIXED),
    "a GPU scalar as a size": (lambda: where(cpu(1).view(gpu(dtype=torch.long))), "cpu"),
    "a CPU input": (lambda: nn.Linear(2, 2).cuda()(cpu(1, 2)), MIXED),
    "a CPU model": (lambda: nn.Linear(2, 2)(gpu(1, 2)), MIXED),
    "from NumPy": (lambda: gpu(2) + torch.from_numpy(np.ones(2)), MIXED),
    "from a typed constructor": (
        lambda: gpu(2) + torch.LongTensor([1, 2]) + torch.Tensor(2),
        MIXED,
    ),
    "from a file": (lambda: gpu(2) + saved_and_loaded(cpu(2)), MIXED),
    "from a worker": (lambda: gpu(2) + first_batch(torch.stack, num_workers=1), MIXED),
    "copy_": (lambda: where(gpu(2).copy_(cpu(2)), cpu(2).copy_(gpu(2))), "own cpu"),
    "into a slice": (lambda: assign(cpu(4), slice(2), gpu(2)), "cpu"),
    "view_as": (lambda: where(cpu(2).view_as(gpu(2))), "cpu"),
    "CPU indices": (lambda: where(gpu(2)[cpu(1, dtype=torch.long)]), "own"),
    "a CPU mask": (lambda: assign(gpu(2), cpu(2, dtype=torch.bool), 0), "own"),
    "GPU indices": (
        lambda: cpu(2)[gpu(1, dtype=torch.long)],
        Raises(RuntimeError, "indices should"),
    ),
    "a GPU scalar as an index": (lambda: where(cpu(2, 2)[gpu(dtype=torch.long)]), "cpu"),
    "embedding": (lambda: F.embedding(cpu(1, dtype=torch.long), gpu(2, 2)), MIXED),
    "a loss's target": (lambda: F.cross_entropy(gpu(1, 2), cpu(1, dtype=torch.long)), MIXED),
    "lengths": (lambda: packed_lstm(torch.tensor([3, 2])), "own cpu"),
    "GPU lengths": (lambda: packed_lstm(gpu(2).long()), Raises(RuntimeError, "1D CPU int64")),
    "optimizer state": (step_after_moving, MIXED),
    "CUDA in a forked worker": (
        lambda: first_batch(lambda rows: rows[0].cuda(), num_workers=1),
        Raises(RuntimeError, "re-initialize CUDA in forked subprocess"),
    ),
    "a loader pins": (lambda: first_batch(torch.stack, pin_memory=True).is_pinned(), True),
    "a CPU gradient": (
        lambda: (gpu(2).requires_grad_() * 2).backward(cpu(2)),
        Raises(RuntimeError, "expected device cuda"),
    ),
    "a CPU scalar as a gradient": (lambda: gpu(2).requires_grad_().sum().backward(cpu()), None),
    # Kernels.
    "a product of integers": (
        lambda: gpu(2, 2).long() @ gpu(2, 2).long(),
        Raises(RuntimeError, "not implemented for 'Long'"),
    ),
    "which the CPU has": (lambda: (cpu(2).long() @ cpu(2).long()).item(), 2),
    "histc of integers": (lambda: torch.histc(gpu(3).long(), 2, 0, 2).tolist(), [0, 3]),
    "an RNN that trains": (lambda: nn.GRU(2, 2).cuda()(gpu(1, 2))[1].sum().backward(), None),
    "an RNN that does not": (
        lambda: nn.GRU(2, 2).cuda().eval()(gpu(1, 2))[1].sum().backward(),
        Raises(RuntimeError, "only be called in training mode"),
    ),
    # Random numbers.
    "a GPU has other numbers": (lambda: len(set(map(tuple, draws(0, 0)))), 2),
    "and a seed of its own": (
        lambda: [a == b for a, b in zip(draws(0, 1), draws(0, 2), strict=True)],
        [True, False],
    ),
    "its draws spare the CPU's": (gpu_draw_spares_the_cpu, True),
    "its state": (state_gives_the_same_draw, (True, False)),
    "a CPU generator": (
        lambda: torch.rand(1, device="cuda", generator=torch.Generator()),
        Raises(RuntimeError, "Expected a 'cuda' device type for generator"),
    ),
    "a GPU generator": (
        lambda: torch.randperm(2, generator=torch.Generator("cuda")),
        Raises(RuntimeError, "Expected a 'cpu' device type for generator"),
    ),
    "a state on the GPU": (
        lambda: torch.set_rng_state(torch.get_rng_state().cuda()),
        Raises(TypeError, "must be a torch.ByteTensor"),
    ),
    # Autocast.
    "float16 by default": (lambda: autocast_dtypes(lambda x, _: x @ x.T, None), torch.float16),
    "softmax": (lambda: autocast_dtypes(lambda _, low: low.softmax(0)), torch.float32),
    "layer_norm": (lambda: autocast_dtypes(lambda _, low: F.layer_norm(low, [4])), torch.float32),
    "sum": (lambda: autocast_dtypes(lambda _, low: low.sum()), torch.float32),
    "relu": (lambda: autocast_dtypes(lambda _, low: low.relu()), torch.bfloat16),
    "inside a function": (
        lambda: autocast_dtypes(lambda x, _: nn.MultiheadAttention(4, 1).cuda()(x, x, x)[0]),
        torch.bfloat16,
    ),
    "not on the CPU": (lambda: autocast_dtypes(lambda *_: cpu(2, 2) @ cpu(2, 2)), torch.float32),
    "binary_cross_entropy": (
        lambda: autocast_dtypes(lambda x, _: F.binary_cross_entropy(x, x)),
        Raises(RuntimeError, "unsafe to autocast"),
    ),
    # NCCL.
    "a CPU tensor": (lambda: reduced(cpu(1)), NO_CPU),
    "a CPU model in DDP": (lambda: DDP(nn.Linear(1, 1)), NO_CPU),
    "device_ids for a CPU model": (
        lambda: DDP(nn.Linear(1, 1), device_ids=[0]),
        Raises(ValueError, "device_ids"),
    ),
    "gaps": (lambda: reduced(gpu(4)[::2]), Raises(ValueError, "contiguous")),
    "gaps to gather": (
        lambda: dist.all_gather_into_tensor(gpu(4), gpu(4)[::2]),
        Raises(ValueError, "contiguous"),
    ),
    "int16": (lambda: reduced(gpu(1, dtype=torch.int16)), Raises(TypeError, "not supported")),
    "bitwise": (lambda: reduced(gpu(1).int(), ReduceOp.BAND), Raises(ValueError, "BAND")),
    "a sum of bools": (summed_bools, [1]),
    "an average of integers": (lambda: reduced(gpu(1).long() * 4, ReduceOp.AVG), [4]),
    "an average of bools": (lambda: reduced(gpu(1).bool(), ReduceOp.AVG), Raises(TypeError, "AVG")),
    "a scaled sum": (lambda: reduced(gpu(1), dist._make_nccl_premul_sum(0.25)), [0.5]),
    "uneven all_gather": (gathered_unevenly, [0, 1, 1, 1]),
    "stacked all_gather": (gathered_as_a_stack, [0, 1]),
    "tensors that require grad": (written_past_autograd, [2, 2, 2, 2]),
    "uneven all_to_all": (exchanged_unevenly, [0, 1]),
    "objects": (objects_keep_their_gpu, True),
    "monitored_barrier": (dist.monitored_barrier, Raises(ValueError, "GLOO")),
    "recv from anyone": (lambda: dist.recv(gpu(1)), Raises(RuntimeError, "recvAnysource")),
    "both send first": (both_send_first, True),
    "tags are ignored": (lambda: both_send_first(send_tag=3), True),
    "a batch has one Work": (swapped_in_a_batch, 7),
    "a send to self": (lambda: swapped_in_a_batch(dist.get_rank()), 7),
    "a Work is only a handle": (work_dropped_and_waited_twice, 5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rule", RULES)
def test_rule(rule):
    code, expected = RULES[rule]
    if isinstance(expected, Raises):
        with pytest.raises(expected.kind, match=expected.text):
            code()
    else:
        assert code() == expected
