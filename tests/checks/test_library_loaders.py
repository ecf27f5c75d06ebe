"""The checks with torchdata's loaders, and with accelerate."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from pytest_ddp.checks import assert_matches_single_process, assert_partitions, assert_resumes

accelerate = pytest.importorskip("accelerate")
stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.ddp(backend="gloo")

DOCUMENTS = [[number + 1] * (3 + number % 3) for number in range(8)]
ROWS = torch.linspace(0, 1, 16).view(16, 1)


class Stream(IterableDataset):
    def __init__(self, documents):
        self.documents = documents

    def __iter__(self):
        return iter(self.documents)


def pad(documents):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, documents)), batch_first=True)


def test_a_stateful_loader_that_pads(ddp):
    def check(own):
        loader = stateful.StatefulDataLoader(Stream(own), 2, collate_fn=pad)
        assert_partitions(loader, dataset=DOCUMENTS)

    check(DOCUMENTS[ddp.rank :: 2])
    with pytest.raises(AssertionError, match=r"Read too often: \(1; 1; 1\)"):
        check([DOCUMENTS[0], *DOCUMENTS[2 + ddp.rank :: 2]])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_stateful_loader_keeps_its_place(is_loaded):
    def make():
        sampler = stateful.sampler.StatefulDistributedSampler(ROWS)
        return stateful.StatefulDataLoader(ROWS, 2, sampler=sampler)

    loader = make()
    batches, expected = iter(loader), torch.cat(list(make())[1:])
    next(batches)
    if is_loaded:
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert_partitions(loader)
    assert torch.equal(torch.cat(list(loader if is_loaded else batches)), expected)


@pytest.mark.ddp(init=False)
def test_accelerates_loaders():
    def prepared(data, **options):
        accelerator = accelerate.Accelerator()
        loader = DataLoader(data, 2, collate_fn=pad, shuffle=not isinstance(data, Stream))
        return accelerate.data_loader.prepare_data_loader(
            loader, accelerator.device, put_on_device=True, rng_types=["generator"], **options
        )

    for options in ({}, {"dispatch_batches": True}, {"use_stateful_dataloader": True}):
        for kind in (list, Stream):
            assert_partitions(loader := prepared(kind(DOCUMENTS), **options))
            assert loader.iteration == 0
            with pytest.raises(AssertionError, match="pads the shards"):
                assert_partitions(prepared(kind(DOCUMENTS[:7]), **options))


class Run:
    """It has dropout, so a random number that the check used up would show."""

    def __init__(self, forget=None):
        self.forget, self.batches = forget, None
        self.model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.loader = stateful.StatefulDataLoader(ROWS, 2)

    def step(self, number):
        if self.batches is None:
            with torch.random.fork_rng():
                self.batches = iter(self.loader)
        self.optimizer.zero_grad()
        self.model(next(self.batches)).mean().backward()
        self.optimizer.step()

    def save(self, folder):
        state = self.model.state_dict(), self.loader.state_dict(), torch.get_rng_state()
        torch.save(state, folder / f"{dist.get_rank()}.pt")

    def load(self, folder):
        model, loader, generator = torch.load(folder / f"{dist.get_rank()}.pt")
        self.model.load_state_dict(model)
        if self.forget != "loader":
            self.loader.load_state_dict(loader)
        torch.set_rng_state(generator)


def test_a_resume_with_a_stateful_loader():
    before = torch.get_rng_state()
    assert_resumes(Run, Run.step, Run.save, Run.load)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(AssertionError, match="the position of the loader loader differs by 2"):
        assert_resumes(partial(Run, "loader"), Run.step, Run.save, Run.load)


class AcceleratedRun:
    """Without `set_epoch`, a resume in a later epoch skips the batches of another order."""

    def __init__(self, sets_epoch):
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
        self.accelerator, model = (
            accelerate.Accelerator(dataloader_config=config),
            torch.nn.Linear(1, 1),
        )
        parts = model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(ROWS, 2, shuffle=True)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(*parts)
        self.done, self.batches = 0, self.remaining(sets_epoch)

    def remaining(self, sets_epoch):
        first, skipped = divmod(self.done, len(self.loader))
        for epoch in range(first, 9):
            if sets_epoch:
                self.loader.set_epoch(epoch)
            skip = self.accelerator.skip_first_batches
            yield from skip(self.loader, skipped) if skipped else self.loader
            skipped = 0

    def step(self, number):
        self.optimizer.zero_grad()
        self.accelerator.backward(self.model(next(self.batches)).square().mean())
        self.optimizer.step()
        self.done += 1

    def save(self, folder):
        self.accelerator.save_state(folder)
        self.accelerator.save(self.done, folder / "done.pt")

    def load(self, folder):
        self.accelerator.load_state(folder)
        self.done = torch.load(folder / "done.pt")


@pytest.mark.ddp(init=False)
def test_a_resume_with_accelerate():
    def check(sets_epoch):
        run = AcceleratedRun
        assert_resumes(partial(run, sets_epoch), run.step, run.save, run.load, before=6)

    accelerate.Accelerator()
    check(sets_epoch=True)
    with pytest.raises(AssertionError, match="a position in the data"):
        check(sets_epoch=False)


@pytest.mark.ddp(init=False)
def test_accelerate_reports_one_process_to_the_reference():
    accelerator = accelerate.Accelerator()

    def check(power):
        def loss(model, rows):
            count = accelerator.reduce(torch.tensor(float(len(rows))))
            return model(rows).square().sum() / count * accelerator.num_processes**power

        assert_matches_single_process(lambda: torch.nn.Linear(1, 2), loss, ROWS)

    check(1)
    with pytest.raises(AssertionError, match="2 times too large"):
        check(2)
