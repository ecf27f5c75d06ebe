"""These tests run Lightning's and transformers' own W&B integrations against `wandb_server`."""

import pytest
import torch


@pytest.mark.ddp(world_size=1, init=False)
def test_lightning_logger(wandb_server, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(width, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logger = lightning.loggers.WandbLogger(save_dir=tmp_path, log_model=True)
    trainer = lightning.Trainer(logger=logger, max_epochs=1, log_every_n_steps=1, accelerator="cpu")
    trainer.fit(Model(2), torch.utils.data.DataLoader(torch.ones(3, 2)))
    logger.experiment.finish()
    run = wandb_server.assert_single_run()
    assert (run.config["width"], len(run.history)) == (2, 3)
    assert [list(artifact.files) for artifact in run.artifacts] == [["model.ckpt"]]
    assert wandb_server.unanswered == []


@pytest.mark.ddp(init=False)
def test_transformers_trainer(ddp, wandb_server, ddp_tmp_path):
    transformers = pytest.importorskip("transformers")
    import wandb

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        ddp_tmp_path, max_steps=2, logging_steps=1, report_to="wandb", use_cpu=True
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data
    ).train()
    wandb.finish()
    ddp.gather(None)
    run = wandb_server.assert_single_run()
    assert (run.rank, run.config["max_steps"]) == (0, 2)
    assert sum("train/loss" in row for row in run.history) == 2
    assert wandb_server.unanswered == []
