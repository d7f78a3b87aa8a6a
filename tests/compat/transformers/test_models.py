import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DynamicCache

from lightning_safety.compat.transformers import attention
from lightning_safety.compat.transformers import models as compat
from lightning_safety.compat.transformers.config import attention_of
from tests.support import models


def test_models_blocks_caches_and_plans_are_recognised():
    model = models.model()
    assert [compat.is_model(thing) for thing in (model, model.lm_head)] == [True, False]
    assert [m for m in model.modules() if compat.is_block(m, model)] == list(model.model.layers)
    assert compat.is_cache(DynamicCache())
    assert compat.tensor_parallel_plan(model)["layers.*.mlp.down_proj"] == "rowwise"


def test_the_outermost_models_are_found_inside_or_with_their_adapters():
    plain, base = models.model(), models.model()
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    module = nn.ModuleDict({"student": adapted, "teacher": plain, "judges": nn.ModuleList([plain])})
    assert compat.find_models(module) == [base, plain]
    assert dict(compat.named_models(module, with_peft=True)) == {
        "student": adapted,
        "teacher": plain,
        "judges.0": plain,
    }


def test_a_model_whose_checkpointing_was_taken_over_runs_each_layer_once():
    model, runs = models.model(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    for module in model.modules():
        compat.take_over_checkpointing(module)
    model(torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
    assert runs == [1]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_redirected_module_calls_us_and_the_model_keeps_its_config(implementation):
    model, calls = models.model(attn_implementation=implementation), []
    tokens = torch.arange(4)[None]
    expected = model(tokens).logits
    (module,) = filter(attention.uses_attention_interface, model.model.layers[0].modules())
    real = attention.redirect(module, lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    assert model(tokens).logits.equal(expected)
    assert (calls, attention_of(model.config)) == ([1], implementation)


def test_a_module_that_builds_masks_still_finds_the_real_implementation():
    module = models.model(attn_implementation="sdpa").model.layers[0].self_attn
    attention.redirect(module, print, builds_masks=True)
    assert attention_of(module.config) in ("eager", "sdpa")
    assert attention.redirect(module, repr) is print
