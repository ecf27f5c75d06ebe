"""A small GPT-2 with gradient checkpointing, tied weights and two forwards for one backward."""

import pytest
import torch

from pytest_ddp import checks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def check(ddp, *, reentrant):
    def make_model():
        sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
        no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(use_cache=False, **sizes, **no_dropout, **tokens)
        model = transformers.GPT2LMHeadModel(config).to(ddp.device).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def loss(model, pairs):
        return sum(model(text, labels=text).loss for text in pairs.unbind(1))

    pairs = torch.randint(32, (2 * ddp.world_size, 2, 8), device=ddp.device)
    checks.assert_matches_single_process(make_model, loss, pairs)


def test_gradients_are_those_of_one_process(ddp):
    check(ddp, reentrant=False)


def test_reentrant_checkpoints_break_ddp(ddp):
    with pytest.raises(RuntimeError, match="ready only once"):
        check(ddp, reentrant=True)
