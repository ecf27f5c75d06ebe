"""`virtual_devices`: DataParallel on the CPU must compute what the plain model computes."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_ddp import virtual_devices


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(1, 1)
        self.second.weight = self.first.weight

    def forward(self, batch, *, scale):
        hidden = checkpoint(self.second, self.first(batch).tanh(), use_reentrant=True)
        return {"out": hidden * scale, "more": [hidden.sin(), None]}


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_gradients_equal_the_plain_models(count):
    plain = Model()
    replicated = copy.deepcopy(plain)
    batches = [torch.arange(24.0).view(8, 3).div(9).requires_grad_() for _ in range(2)]
    with virtual_devices(count):
        for model, batch in zip((plain, nn.DataParallel(replicated)), batches, strict=True):
            output = model(batch, scale=2)
            (output["out"].sum() + output["more"][0].sum()).backward()
    torch.testing.assert_close(batches[0].grad, batches[1].grad)
    for name in ("first.weight", "first.bias", "second.bias"):
        torch.testing.assert_close(
            plain.get_parameter(name).grad, replicated.get_parameter(name).grad
        )


def assert_same_gradients(plain, loss):
    replicated = copy.deepcopy(plain)
    loss(plain).backward()
    with virtual_devices(3):
        loss(nn.DataParallel(replicated)).backward()
    for ours, theirs in zip(replicated.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_gradient_penalty_reaches_the_parameters():
    def penalized(model):
        batch = torch.linspace(-1, 1, 10).view(5, 2).requires_grad_()
        score = model(batch).square().sum()
        (slope,) = torch.autograd.grad(score, batch, create_graph=True)
        return score + slope.square().sum()

    assert_same_gradients(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), penalized)


def test_a_recurrent_layer_called_twice():
    class Recurrent(nn.GRU):
        def forward(self, batch):
            return super().forward(batch)[0]

    batch = torch.linspace(-1, 1, 24).view(4, 3, 2)
    assert_same_gradients(Recurrent(2, 2, batch_first=True), lambda rnn: rnn(rnn(batch)).sum())


def test_backward_frees_the_graph_unless_asked_to_keep_it():
    with virtual_devices(2):
        loss = nn.DataParallel(nn.Linear(2, 2))(torch.ones(2, 2)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_replicas_follow_autocast(mode):
    model = nn.Linear(2, 2)
    with virtual_devices(2), mode(), torch.autocast("cpu"):
        assert nn.DataParallel(model)(torch.ones(2, 2)).dtype == torch.bfloat16


def test_replicas_run_backward_side_by_side():
    barrier = threading.Barrier(3)
    model = nn.Linear(2, 2)

    def wait_for_the_other_replicas(grad):
        barrier.wait(60)

    def add_backward_hook(module, args, output):
        output.register_hook(wait_for_the_other_replicas)

    model.register_forward_hook(add_backward_hook)
    with virtual_devices(3):
        nn.DataParallel(model)(torch.ones(3, 2)).sum().backward()
    assert model.bias.grad.tolist() == [3, 3]


def test_the_first_replica_updates_buffers():
    model = nn.BatchNorm1d(1, momentum=1)
    with virtual_devices(2):
        nn.DataParallel(model)(torch.tensor([[1.0], [3.0], [10.0], [30.0]]))
    assert model.running_mean.item() == 2


def test_a_gradient_is_never_dropped_silently():
    stash, model = [], nn.Linear(2, 2)
    model.register_forward_hook(lambda module, args, output: stash.append(output))
    with virtual_devices(2):
        nn.DataParallel(model)(torch.ones(2, 2))
        with pytest.raises(RuntimeError, match="left a replica"):
            stash[0].sum().backward()


def test_backward_after_the_block_says_what_to_do():
    with virtual_devices(2):
        loss = nn.DataParallel(nn.Linear(2, 2))(torch.ones(2, 2)).sum()
    with pytest.raises(RuntimeError, match="call backward inside"):
        loss.backward()


def test_blocks_nest():
    with virtual_devices(2):
        assert_same_gradients(nn.Linear(2, 2), lambda model: model(torch.ones(3, 2)).sum())
        assert nn.DataParallel(nn.Identity()).device_ids == [0, 1]


def test_torch_is_restored():
    before = nn.DataParallel(nn.Identity()).device_ids
    with virtual_devices(5):
        assert nn.DataParallel(nn.Identity()).device_ids == [0, 1, 2, 3, 4]
    assert nn.DataParallel(nn.Identity()).device_ids == before


def test_bad_count():
    with pytest.raises(ValueError, match="at least 1, got 0"), virtual_devices(0):
        pass
