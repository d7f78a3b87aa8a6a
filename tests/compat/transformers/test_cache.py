"""Models that are called as users call them, with the key/value cache left on.

In transformers 4, these families take the cache back from their blocks and make a tuple of it.
"""

from functools import partial

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP

FAMILIES = {
    "gptj": {"rotary_dim": 4},
    "stablelm": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 16, "num_experts_per_tok": 2},
}


def default_loss(model, batch):
    return model(**batch).loss


def train_with_the_cache_on(options):
    for family, changes in FAMILIES.items():
        parity.assert_parity(options, build=partial(models.model, family, **changes), step=default_loss)


@pytest.mark.parametrize("options", [RECOMPUTE, SP, CP | RECOMPUTE], ids=["recomputed", "sp", "cp, recomputed"])
def test_blocks_that_get_no_cache_make_the_update_of_one_process(options):
    ranks.run(2, train_with_the_cache_on, options)


def loss_after_a_prefix(model, batch):
    tokens = batch["input_ids"]
    with torch.no_grad():
        past = model(tokens[:, :6], use_cache=True).past_key_values
    return model(tokens[:, 6:], past_key_values=past, labels=tokens[:, 6:].contiguous()).loss


def train_after_a_prefix(options):
    for family in ("stablelm", "gpt2"):
        build, rows = partial(models.model, family), models.rows(8, kind="full")
        parity.assert_parity(options, build=build, rows=rows, step=loss_after_a_prefix)


@pytest.mark.parametrize("options", [RECOMPUTE, CP], ids=["recomputed", "cp"])
def test_a_past_that_the_caller_brings_is_attended_to(options):
    ranks.run(2, train_after_a_prefix, options)


def go_on_from_a_recomputed_forward():
    tokens = models.rows(1, kind="full")[0]["input_ids"][None]
    t5 = models.model("t5", auto=AutoModelForSeq2SeqLM, d_ff=16, num_decoder_layers=2)

    def decoder_only(model, tokens):
        return model(tokens[:, -1:], past_key_values=model(tokens[:, :-1]).past_key_values)

    def encoder_decoder(model, tokens):
        past = model(tokens, decoder_input_ids=tokens[:, :-1]).past_key_values
        return model(tokens, decoder_input_ids=tokens[:, -1:], past_key_values=past)

    for model, step in ((models.model("stablelm"), decoder_only), (t5, encoder_decoder)):
        with pytest.raises(ValueError, match="cache is empty"):
            parity.trainer(RECOMPUTE).fit(parity.Task(model, step), parity.loader([tokens]))


def test_the_cache_of_a_recomputed_forward_is_refused():
    ranks.run(1, go_on_from_a_recomputed_forward)
