"""A Lightning module. With `init=False`, the Trainer makes the process group, as under torchrun."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pytest_ddp import checks

lightning = pytest.importorskip("lightning")


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.ddp(init=False, check_sync=True)
def test_fit(ddp, ddp_tmp_path, wandb_server):
    model = Regressor()
    trainer = lightning.Trainer(
        accelerator=ddp.device.type,
        devices=ddp.world_size,
        strategy="ddp",
        max_epochs=1,
        log_every_n_steps=1,
        logger=lightning.pytorch.loggers.WandbLogger(save_dir=ddp_tmp_path),
        enable_progress_bar=False,
    )
    with checks.assert_single_writer(ddp_tmp_path):
        trainer.fit(model, DataLoader(torch.arange(48.0).view(24, 2), batch_size=2))
        trainer.logger.experiment.finish()
    assert (trainer.global_rank, trainer.global_step) == (ddp.rank, 12 // ddp.world_size)
    checks.assert_in_sync(model.to(ddp.device))
    assert len(wandb_server.assert_single_run().history) == trainer.global_step
