"""Uneven labels over ranks and micro-batches."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from tests.support import models, parity, ranks


def check(**case):
    parity.assert_parity(**case)


def masked_mean(model, batch):
    """Divides by zero on a batch without labels, as hand-written losses do."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels.clamp(min=0), reduction="none")
    count = (labels != -100).sum()
    return {"loss": (losses * (labels != -100)).sum() / count, "loss_weight": count}


def without_labels(rows, *indices):
    for index in indices:
        rows[index]["labels"][:] = -100
    return rows


@pytest.mark.parametrize("step", [parity.model_loss, masked_mean])
def test_accumulation_with_a_short_last_window_and_batches_without_labels(step):
    rows = without_labels(models.rows(20), 0, 1, 14, 15)
    ranks.run(2, check, rows=rows, step=step, accumulate_grad_batches=3)


def finite_loss(model, batch):
    loss = parity.model_loss(model, batch)
    assert loss.isfinite()
    return loss


def test_a_rank_without_labels_has_a_finite_loss():
    ranks.run(2, check, rows=without_labels(models.rows(8), 2, 3), step=finite_loss)


def test_batch_weighting_is_a_mean_of_means():
    ranks.run(2, check, options={"loss_weighting": "batch"}, accumulate_grad_batches=2, mean_of_means=True)


def own_normalisation(model, batch):
    return model(**batch, num_items_in_batch=20).loss


def test_a_step_that_normalises_by_itself_is_left_alone():
    ranks.run(2, check, step=own_normalisation, mean_of_means=True)


def without_cache_flag(model, batch):
    return model(**batch).loss


def check_other_heads():
    t5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    parity.assert_parity(build=partial(models.model, "t5", auto=AutoModelForSeq2SeqLM, **t5))
    parity.assert_parity(build=partial(models.model, "bert", auto=AutoModelForMaskedLM), step=without_cache_flag)
    rows = [row | {"labels": index % 2 if index else -100} for index, row in enumerate(models.rows(8))]
    classifier = partial(models.model, auto=AutoModelForSequenceClassification)
    parity.assert_parity(build=classifier, rows=rows)


def test_labels_that_are_not_shifted():
    ranks.run(2, check_other_heads)


def announce(step):
    logging.getLogger("lightning.pytorch").addHandler(logging.StreamHandler())
    parity.assert_parity(step=step, mean_of_means=step is own_normalisation)
    if step is parity.model_loss:
        task = parity.Task(models.model("mixtral", output_router_logits=True))
        parity.trainer({"verify": False}).fit(task, parity.loader([default_collate(models.rows(2))]))


@pytest.mark.parametrize(("step", "said"), [(parity.model_loss, "by token"), (own_normalisation, "by batch")])
def test_rank_zero_says_which_weighting_is_in_force(step, said):
    first, second = ranks.launch(2, announce, step)
    assert (first.exitcode, second.exitcode) == (0, 0), first.output
    assert f"loss weighting: {said}" in first.output
    assert ("whole batch, but for the routers' balance loss" in first.output) == (said == "by token")
    assert "2 ranks = data 2 x context 1 x tensor 1" in first.output
    assert "2 x LlamaDecoderLayer sharded" in first.output
    assert "fsdp2_safe" not in second.output


def token_losses(model, batch, **options):
    """As a step computes them that also has the model compute its loss, to log it."""
    output, labels = model(**batch), batch["labels"][:, 1:]
    return F.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels, **options), labels != -100, output.loss


def row_mean(model, batch):
    losses, counted, _ = token_losses(model, batch, reduction="none")
    return (losses.sum(1) / counted.sum(1)).mean()


def preference_plus_imitation(model, batch):
    losses, _, imitation = token_losses(model, batch, reduction="none")
    return imitation - F.logsigmoid(losses[0].sum() / 10 - losses[1].sum() / 10)


def weighted_by_hand(model, batch):
    return model(**batch).loss * (batch["labels"] != -100).sum() / 20


def smoothed(model, batch):
    return token_losses(model, batch, label_smoothing=0.1)[0]


def summed_and_divided(model, batch):
    losses, counted, _ = token_losses(model, batch, reduction="none")
    return (losses * counted).sum() / counted.sum().clamp(min=1)


def labels_not_passed(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def two_passes(model, batch):
    return (model(**batch).loss.mean() + 2 * model(**batch).loss) / 3


def picked_and_masked(model, batch):
    """No cross-entropy in sight, and only the mask tells the count."""
    logits, counted = model(batch["input_ids"]).logits[:, :-1], batch["attention_mask"][:, 1:]
    picked = logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    return -(picked * counted).sum() / counted.sum()


def in_recomputed_chunks(model, batch):
    """As many chunks as the rank has labels for, so reading the graph must not run the head again."""
    hidden, labels = model.model(batch["input_ids"]).last_hidden_state[:, :-1], batch["labels"][:, 1:]
    hidden, labels = hidden[labels != -100], labels[labels != -100]

    def summed(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden), labels, reduction="sum")

    chunks = zip(hidden.split(4), labels.split(4), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)


def row_by_row(model, batch):
    rows = zip(model(**batch).logits, batch["labels"], strict=True)
    return sum(F.cross_entropy(logits[:-1], labels[1:]) for logits, labels in rows) / len(batch["labels"])


def check_rules():
    for step in (row_mean, row_by_row):
        check(step=step, mean_of_means=True, micro_batch=1)
    for step in (picked_and_masked, in_recomputed_chunks):
        check(step=step)
    for step in (row_mean, preference_plus_imitation, weighted_by_hand):
        check(step=step, mean_of_means=True, accumulate_grad_batches=2)
    for step in (smoothed, summed_and_divided, labels_not_passed, two_passes):
        check(step=step, rows=without_labels(models.rows(12), 2, 3), accumulate_grad_batches=2)


def test_a_loss_is_weighted_by_token_if_it_is_a_token_mean_and_only_then():
    ranks.run(2, check_rules)


class Watches(parity.Task):
    def on_train_start(self):
        self.seen = []

    def on_after_backward(self):
        self.seen.append(self.model.lm_head.weight.grad.full_tensor().cpu())


def check_sizes():
    rows, plain = models.rows(12), models.model()
    module = parity.assert_parity(task=Watches, rows=rows, accumulate_grad_batches=3)
    assert len(module.seen) == 3
    for done, seen in enumerate(module.seen, 1):
        loss = parity.model_loss(plain, default_collate(rows[: 4 * done])) * done / 3
        torch.testing.assert_close(seen, *torch.autograd.grad(loss, plain.lm_head.weight))


def test_after_each_backward_the_gradients_are_their_share_of_the_mean_so_far():
    ranks.run(2, check_sizes)
