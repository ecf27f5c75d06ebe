"""An accelerate loop. Its state is global, and `init=False` gives each test new processes."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pytest_ddp import checks

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.ddp(init=False)


class Training:
    def __init__(self):
        self.accelerator = accelerate.Accelerator()
        model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)

    def step(self, number):
        self.optimizer.zero_grad()
        batch = torch.randn(4, 2, device=self.accelerator.device)
        self.accelerator.backward(self.model(batch).square().mean())
        self.optimizer.step()


def test_the_prepared_loader_shares_the_data_out(ddp):
    accelerator = accelerate.Accelerator()
    assert (accelerator.process_index, accelerator.num_processes) == (ddp.rank, ddp.world_size)
    checks.assert_partitions(accelerator.prepare(DataLoader(range(48), 4, shuffle=True)))


@pytest.mark.ddp(check_sync=True)
def test_save_state_resumes(ddp_tmp_path):
    accelerate.Accelerator()  # Makes the process group.
    checks.assert_resumes(
        make=Training,
        step=Training.step,
        save=lambda training, path: training.accelerator.save_state(path),
        load=lambda training, path: training.accelerator.load_state(path),
        folder=ddp_tmp_path,
    )
