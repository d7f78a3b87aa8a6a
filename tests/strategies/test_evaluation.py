"""Validation, test, prediction and generation."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, default_collate
from torchmetrics import CatMetric, SumMetric

from tests.support import lines, models, parity, ranks
from tests.support.layouts import CP, SP, TP


class Evaluated(parity.Task):
    def __init__(self):
        super().__init__(models.model())
        self.tokens, self.firsts = SumMetric(), CatMetric()

    def on_validation_epoch_start(self):
        self.late = {"rows": SumMetric().to(self.device)}

    def validation_step(self, batch):
        self.late["rows"].update(len(batch["input_ids"]))
        self.tokens.update(batch["attention_mask"].sum())
        self.firsts.update(batch["input_ids"][:, 0])
        self.log("metric", self.tokens)
        self.log("sum", batch["attention_mask"].sum().float(), sync_dist=True, reduce_fx="sum")
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        self.seen = sorted(self.firsts.compute().tolist())
        self.gathered = len(self.all_gather(torch.ones(1)))
        self.firsts.reset()
        self.rows = self.late["rows"].compute().item()

    test_step = validation_step

    def predict_step(self, batch):
        return batch["input_ids"], self.model(batch["input_ids"]).logits


def validate_and_test():
    module, trainer = Evaluated(), parity.trainer(TP, use_distributed_sampler=True)
    (validated,) = trainer.validate(module, DataLoader(models.rows(4)), verbose=False)
    (tested,) = trainer.test(module, DataLoader(models.rows(4)), verbose=False)
    assert tested == validated
    return validated, module.seen, module.gathered, module.rows


def test_metrics_count_each_sample_once():
    rows, model = models.rows(4), models.model()
    tokens = sum(row["attention_mask"].sum().item() for row in rows)
    loss = sum(model(**default_collate([row])).loss.item() for row in rows) / 4
    for logged, seen, gathered, counted in ranks.run(4, validate_and_test):
        assert logged == pytest.approx({"metric": tokens, "sum": tokens, "loss": loss}, rel=1e-4)
        assert seen == sorted(row["input_ids"][0].item() for row in rows)
        assert (gathered, counted) == (2, 4)


def predict():
    predictions = parity.trainer(use_distributed_sampler=True).predict(Evaluated(), DataLoader(models.rows(5)))
    for tokens, logits in predictions:
        torch.testing.assert_close(logits, models.model()(tokens).logits.detach(), atol=1e-4, rtol=1e-4)
    return len(predictions)


def test_prediction_when_the_rows_do_not_divide_by_the_ranks():
    assert ranks.run(2, predict) == [3, 2]


def predict_in_order():
    example = re.search(r"class InOrder.*?(?=```)", (ranks.ROOT / "docs/data.md").read_text(), re.DOTALL)[0]
    exec(example, names := {"BasePredictionWriter": BasePredictionWriter, "torch": torch})
    collector, module = names["InOrder"](), lines.module(predict_step=lambda self, batch: self.model(batch))
    lines.trainer(use_distributed_sampler=True, callbacks=[collector]).predict(module, DataLoader(lines.rows(5), 2))
    torch.testing.assert_close(torch.stack(collector.rows), lines.line()(lines.rows(5)))


def test_the_manuals_callback_gives_the_predictions_in_order():
    ranks.run(2, predict_in_order)


def continuation(model, prompt, tokens):
    return model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).tolist()


class Generating(parity.Task):
    def validation_step(self, batch):
        self.generated = [continuation(self.model, batch["prompt"], tokens) for tokens in batch["lengths"]]
        self.calls = self.all_gather(len(self.generated)).flatten().tolist()

    def on_validation_end(self):
        self.outside = continuation(self.model, torch.tensor([[5, 6, 7]], device=self.device), 3)


def generate(options):
    index, _ = parity.data_ranks(options)
    batch = {"prompt": models.rows(2, kind="full")[index]["input_ids"][None], "lengths": [[2], [6, 3]][index]}
    module, trainer = Generating(models.model()), parity.trainer(options | {"activation_checkpointing": True})
    trainer.fit(module, parity.loader([default_collate(models.rows())] * 2), parity.loader([batch]))
    plain = models.model().eval()
    plain.load_state_dict(parity.whole_weights(module.model))
    assert module.generated == [continuation(plain, batch["prompt"], tokens) for tokens in batch["lengths"]]
    assert module.calls == [1, 2][: parity.data_ranks(options)[1]]
    assert module.outside == continuation(plain, torch.tensor([[5, 6, 7]]), 3)
    if options:
        module.validation_step = lambda batch: continuation(module.model, batch["prompt"], 2 + trainer.global_rank)
        with pytest.raises(RuntimeError, match=r"gave generate\(\) different arguments"):
            trainer.validate(module, parity.loader([batch]))


@pytest.mark.parametrize("options", [{}, SP, CP], ids=["dp", "sp", "cp"])
def test_generation_in_which_ranks_stop_at_different_lengths(options):
    ranks.run(2, generate, options)


def decode_by_hand():
    tokens = models.rows(1, kind="full")[0]["input_ids"][None]
    expected = models.model()(tokens).logits[:, -1]

    class Decoding(parity.Task):
        def validation_step(self, tokens):
            asked = self.model(tokens[:, :-1], use_cache=True).past_key_values
            logits = self.model(tokens[:, -1:], past_key_values=asked).logits[:, -1]
            torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
            with pytest.raises(ValueError, match="cache is empty"):
                self.model(tokens[:, -1:], past_key_values=self.model(tokens[:, :-1]).past_key_values)

    parity.trainer(CP).validate(Decoding(models.model()), parity.loader([tokens]), verbose=False)


def test_a_cache_is_filled_when_asked_for_and_refused_when_it_was_not():
    ranks.run(2, decode_by_hand)


def validate_then_fit():
    def evaluated_first(*args):
        module = Evaluated()
        parity.trainer({"reshard_after_forward": False}).validate(module, DataLoader(models.rows(2)), verbose=False)
        return module

    parity.assert_parity({"reshard_after_forward": False}, task=evaluated_first)


def test_a_module_that_was_validated_trains_under_another_trainer():
    ranks.run(2, validate_then_fit)


def gather_nothing_on_one_rank():
    def collect(self):
        self.seen = self.all_gather(torch.tensor([] if lines.rank() else [[1, 2, 3], [4, 5, 6]])).tolist()

    module = lines.module(on_validation_epoch_end=collect)
    lines.trainer(use_distributed_sampler=True).validate(module, DataLoader(lines.rows(3)), verbose=False)
    return module.seen


@pytest.mark.slow
def test_a_rank_without_rows_gets_their_shape_and_dtype_from_another():
    assert ranks.run(2, gather_nothing_on_one_rank) == [[[[1, 2, 3], [4, 5, 6]], [[0, 0, 0], [0, 0, 0]]]] * 2
