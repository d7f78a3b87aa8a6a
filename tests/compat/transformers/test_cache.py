"""Models that are called as users call them, with the key/value cache left on.

In transformers 4, these families take the cache back from their blocks and make a tuple of it.
"""

from functools import partial

import pytest
import torch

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


def go_on_from_a_recomputed_forward():
    tokens = models.rows(1, kind="full")[0]["input_ids"][None]
    expected = models.model("stablelm")(tokens).logits[:, -1].detach()

    class Decoding(parity.Task):
        def training_step(self, tokens):
            with torch.no_grad():
                filled = self.model(tokens[:, :-1]).past_key_values
                logits = self.model(tokens[:, -1:], past_key_values=filled).logits[:, -1]
            torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
            self.model(tokens[:, -1:], past_key_values=self.model(tokens[:, :-1]).past_key_values)

    with pytest.raises(ValueError, match="cache is empty"):
        parity.trainer(RECOMPUTE).fit(Decoding(models.model("stablelm")), parity.loader([tokens]))


def test_the_cache_of_a_recomputed_forward_is_refused():
    ranks.run(1, go_on_from_a_recomputed_forward)
