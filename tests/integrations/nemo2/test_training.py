import lightning
import pytest
import torch
import torch.nn.functional as F
from nemo.automodel.loss import linear_ce
from nemo.collections.llm.gpt.model import hf_auto_model_for_causal_lm

from lightning_safety.integrations.nemo import apply
from tests.integrations.nemo2 import job
from tests.support import ranks

TP_CP_SP = {"tensor_parallel_size": 2, "context_parallel_size": 2, "sequence_parallel": True}


def train(assets, options=None, model=None, **settings):
    recipe = job.recipe(assets, ".", **settings)
    for name, value in (model or {}).items():
        setattr(recipe.model, name, value)
    return job.train(recipe if options is None else apply(recipe, **options))


def assert_same(results, expected):
    assert list(expected.losses) == [1, 2, 3, 4]
    for result in results:
        assert result.losses == pytest.approx(expected.losses, abs=1e-4)
        torch.testing.assert_close(result.weights, expected.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize(
    ("size", "rows", "options", "enable_grad_ckpt"),
    [
        pytest.param(1, 4, {}, False, id="one-rank"),
        pytest.param(2, 2, {"cpu_offload": True}, False, id="dp2-offload"),
        pytest.param(4, 2, {"context_parallel_size": 2}, True, id="dp2-cp2-grad-ckpt"),
        pytest.param(4, 4, TP_CP_SP, True, id="tp2-cp2-sp-grad-ckpt"),
    ],
)
def test_a_layout_trains_as_the_recipe_does_without_us(assets, peft, size, rows, options, enable_grad_ckpt):
    results = ranks.run(size, train, assets, options, {"enable_grad_ckpt": enable_grad_ckpt}, peft=peft, rows=rows)
    assert_same(results, job.without_us(assets, peft=peft))


def test_accumulated_batches_are_weighted_by_their_loss_mask(assets):
    [result] = ranks.run(1, train, assets, {}, rows=2, accumulate=2)
    torch.testing.assert_close(result.weights, job.without_us(assets, peft="none").weights, atol=1e-4, rtol=0)


def test_batch_weighting_gives_nemos_own_mean_of_means(assets):
    results = ranks.run(2, train, assets, {"loss_weighting": "batch"}, rows=1, accumulate=2)
    assert_same(results, ranks.run(2, train, assets, rows=1, accumulate=2)[0])


def test_nemos_token_rate_counts_each_batch_once(assets):
    result, *_ = ranks.run(4, train, assets, {"context_parallel_size": 2}, rows=1, accumulate=2, steps=2)
    assert result.tokens == ranks.run(1, train, assets, rows=1, accumulate=4, steps=2)[0].tokens


class MaskOddRows(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        rows = torch.arange(4)[trainer.global_rank :: trainer.world_size]  # as the sampler deals them
        batch["loss_mask"][rows % 2 == 1] = 0


def train_with_half_the_rows_masked(assets, with_us, rows):
    recipe = job.recipe(assets, ".", rows=rows)
    recipe.trainer.callbacks.append(MaskOddRows())
    return job.train(apply(recipe) if with_us else recipe)


def test_a_rank_whose_labels_are_all_masked_adds_nothing(assets):
    [expected] = ranks.run(1, train_with_half_the_rows_masked, assets, with_us=False, rows=4)
    assert_same(ranks.run(2, train_with_half_the_rows_masked, assets, with_us=True, rows=2), expected)


def test_the_recipes_own_bfloat16_gives_its_losses(assets):
    model = {"default_dtype": torch.bfloat16}
    [expected] = ranks.run(1, train, assets, None, model)
    [result] = ranks.run(1, train, assets, {}, model)
    assert result.losses == pytest.approx(expected.losses, rel=1e-3)


def train_with_linear_loss(assets, options, **settings):
    """NeMo's linear loss, but for its innermost call: a Triton kernel, which ``test_linear_loss_kernel.py`` covers."""
    calls = []

    def kernel(hidden, weight, targets, reduction, **_):
        calls.append((type(hidden.data), type(weight.data), hidden.is_contiguous()))
        return F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten(), reduction=reduction)

    linear_ce.linear_cross_entropy = kernel
    hf_auto_model_for_causal_lm.HAVE_LINEAR_LOSS_CE = True
    result = train(assets, options, {"use_linear_ce_loss": True}, **settings)
    assert calls == [(torch.Tensor, torch.Tensor, True)] * 4
    return result


@pytest.mark.parametrize(("size", "rows", "options", "peft"), [(2, 2, {}, "lora"), (4, 4, TP_CP_SP, "none")])
def test_the_linear_loss_gets_the_whole_head_and_sequence(assets, size, rows, options, peft):
    results = ranks.run(size, train_with_linear_loss, assets, options, peft=peft, rows=rows)
    assert_same(results, job.without_us(assets, peft=peft))
