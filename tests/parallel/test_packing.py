"""Documents that share a row are trained and evaluated as if each had its own."""

import inspect
import logging
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from transformers import AutoModel, DynamicCache

from lightning_safety.parallel.runtime.cache import watch_calls
from lightning_safety.parallel.runtime.documents.dense import narrowed
from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP

ROWS = [(8, 1, 5), (3, 11)]  # the lengths of the documents; the models' window is 6
TOKENS = torch.randint(3, models.VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ROWS])
DOCUMENTS = [document[None] for tokens, row in zip(TOKENS, ROWS, strict=True) for document in tokens.split(row)]


def packed(padding=None):
    batch = {"input_ids": TOKENS, "position_ids": POSITIONS, "labels": TOKENS.masked_fill(POSITIONS == 0, -100)}
    if padding is None:
        return batch
    batch["attention_mask"] = torch.ones_like(TOKENS)
    return {name: F.pad(value, padding, value=-100 * (name == "labels")) for name, value in batch.items()}


def loss_of_lone_documents(model):
    losses = [F.cross_entropy(model(input_ids=d).logits[0, :-1], d[0, 1:], reduction="none") for d in DOCUMENTS]
    return torch.cat(losses).mean()


def watched(model):
    said = []
    watch_calls(model, states={}, announce=said.append)
    return model, said


@pytest.mark.parametrize(
    ("family", "attention"), [("mistral", "sdpa"), ("gemma2", "eager"), ("gpt2", "sdpa"), ("opt", "eager")]
)
def test_a_packed_row_has_the_loss_of_its_documents_whatever_comes_with_it(family, attention):
    plain = models.model(family, attn_implementation=attention, init_std=0.3)
    wanted = loss_of_lone_documents(plain)
    assert abs(plain(**packed((0, 0))).loss - wanted) > 1e-3
    model, said = watched(plain)
    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cached = [packed() | {"use_cache": True}] + [packed() | {cache: DynamicCache()}] * (family != "gpt2")
    for batch in [packed(), packed((0, 0)), packed((0, 3)), packed((2, 1)), *cached]:
        with torch.no_grad():
            torch.testing.assert_close(model(**batch).loss, wanted)
    assert said


def test_padding_and_generation_are_not_taken_for_packing():
    mask = torch.tensor([[0, 0, 0] + [1] * 11, [1] * 4 + [0] * 2 + [1] * 5 + [0] * 3])
    batch = {"input_ids": TOKENS, "attention_mask": mask}
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    plain, (model, said) = models.model(), watched(models.model())
    output = model(**batch, position_ids=positions)
    assert torch.equal(output.logits, plain(**batch, position_ids=positions).logits)
    assert output.past_key_values.get_seq_length() == 14
    assert torch.equal(model.generate(**batch, max_new_tokens=3), plain.generate(**batch, max_new_tokens=3))
    assert not said


def test_an_encoder_still_sees_both_halves_of_a_sentence_pair():
    plain, (model, _) = models.model("bert", auto=AutoModel), watched(models.model("bert", auto=AutoModel))
    with pytest.warns(UserWarning, match="sentence pair"):
        output = model(TOKENS, position_ids=POSITIONS)
    assert torch.equal(output.pooler_output, plain(TOKENS, position_ids=POSITIONS).pooler_output)


@pytest.mark.parametrize(("family", "cause"), [("mamba", "carries state"), ("bloom", "does not read position_ids")])
def test_a_model_that_cannot_keep_documents_apart_warns_once(family, cause):
    model, said = watched(models.model(family))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(**packed())
        model(**packed())
    (message,) = [str(warning.message) for warning in caught if "packed" in str(warning.message)]
    assert cause in message
    assert "a row of its own" in message
    assert not said


def test_a_block_mask_is_narrowed_like_a_dense_one():
    numbers = (POSITIONS == 0).cumsum(1)
    causal = create_block_mask(lambda row, head, query, key: query >= key, None, None, 14, 14, "cpu")
    dense = create_mask(narrowed(causal, numbers, torch.bool, causal=True).mask_mod, 2, 1, 14, 14, "cpu")
    assert torch.equal(
        dense[:, 0], torch.stack([torch.block_diag(*(torch.ones(n, n).tril() for n in r)) for r in ROWS])
    )


class Validated(parity.Task):
    def validation_step(self, batch):
        self.validation_loss = self.model(**batch, use_cache=True).loss.cpu()


def with_lora():
    torch.manual_seed(0)
    return get_peft_model(models.model(), LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))


def with_own_checkpointing():
    model = models.model("opt")
    model.gradient_checkpointing_enable()
    return model


CASES = [
    ({}, models.model, None),
    ({"fused_loss": True} | RECOMPUTE, with_lora, (0, 2)),
    ({"wrap": ()}, partial(models.model, "mistral"), (2, 0)),
    (CP, with_own_checkpointing, None),
    (SP | {"verify": False}, partial(models.model, "gemma2"), (1, 1)),
]


def train_every_case():
    logging.getLogger("lightning.pytorch").handlers[:] = [logging.StreamHandler()]
    logging.getLogger("lightning.pytorch").propagate = False
    for options, build, padding in CASES:
        module, plain = Validated(build(), lambda model, batch: model(**batch).loss), build()
        data = parity.loader([packed(padding)])
        parity.trainer(options, num_sanity_val_steps=0).fit(module, data, data)
        before = parity.whole_weights(plain)
        loss_of_lone_documents(plain).backward()
        parity.SGD(plain.parameters()).step()
        parity.assert_same_update(before, parity.whole_weights(module.model), parity.whole_weights(plain), 1e-3)
        torch.testing.assert_close(module.validation_loss, loss_of_lone_documents(plain))


def test_every_layout_trains_and_validates_on_the_documents_alone_and_rank_zero_says_so_once():
    first, second = ranks.launch(2, train_every_case)
    assert (first.exitcode, second.exitcode) == (0, 0), first.output + second.output
    assert [outcome.output.count("kept apart") for outcome in (first, second)] == [len(CASES), 0]
