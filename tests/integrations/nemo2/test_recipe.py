import copy

import fiddle
import nemo_run
import pytest
from nemo import lightning as nl
from nemo.collections import llm
from nemo.utils.exp_manager import TimingCallback
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from lightning_safety import FSDP2SafeStrategy, Watchdog, safety_callbacks
from lightning_safety.integrations.nemo import AutomodelStrategy, apply

OURS = [type(callback) for callback in safety_callbacks()]
LAYOUT = {"tensor_parallel_size": 2, "context_parallel_size": 2, "sequence_parallel": True}


@pytest.fixture
def recipe():
    return llm.recipes.hf_auto_model_for_causal_lm.finetune_recipe(model_name="some/model")


def options(recipe):
    return recipe.trainer.strategy.__arguments__


def test_the_recipe_is_changed_in_place_and_keeps_its_callbacks(recipe):
    assert apply(recipe) is recipe
    assert isinstance(fiddle.build(recipe.trainer.strategy), FSDP2SafeStrategy)
    assert [type(callback) for callback in fiddle.build(recipe.trainer.callbacks)] == [TimingCallback, *OURS]


def test_a_second_call_changes_nothing(recipe):
    once = copy.deepcopy(apply(recipe, cpu_offload=True, **LAYOUT))
    assert apply(recipe) == once


@pytest.mark.parametrize("given", [None, Watchdog(timeout=5), (nemo_run.Config(Watchdog, timeout=5),)])
def test_the_callbacks_become_a_list_with_one_of_each(recipe, given):
    recipe.trainer.callbacks = given
    callbacks = fiddle.build(apply(recipe).trainer.callbacks)
    assert isinstance(callbacks, list)
    assert sorted(type(callback).__name__ for callback in callbacks) == sorted(kind.__name__ for kind in OURS)


@pytest.mark.parametrize(
    "make", [nemo_run.Config, lambda kind, **arguments: kind(**arguments)], ids=["config", "built"]
)
def test_the_recipes_own_layout_is_carried_over(recipe, make):
    recipe.trainer.strategy = make(
        nl.FSDP2Strategy, data_parallel_size=2, offload_policy=make(CPUOffloadPolicy), **LAYOUT
    )
    recipe.model.enable_grad_ckpt = True
    assert options(apply(recipe)) == LAYOUT | {"cpu_offload": True, "activation_checkpointing": True}


def test_options_win_over_the_recipe(recipe):
    recipe.trainer.strategy = nemo_run.Config(nl.FSDP2Strategy, offload_policy=CPUOffloadPolicy(), **LAYOUT)
    recipe.model.enable_grad_ckpt = True
    mine = {"context_parallel_size": 4, "cpu_offload": False, "activation_checkpointing": False}
    assert options(apply(recipe, **mine)) == LAYOUT | mine
    assert not recipe.model.enable_grad_ckpt


def test_what_the_recipe_leaves_open_stays_at_our_default(recipe):
    recipe.trainer.strategy = nemo_run.Config(
        nl.FSDP2Strategy, tensor_parallel_size="auto", sequence_parallel=True, offload_policy=OffloadPolicy()
    )
    assert options(apply(recipe)) == {}


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"tp_size": 2}, "no option tp_size. It takes .*tensor_parallel_size"), ({"loss_weighting": "row"}, "token")],
)
def test_a_bad_option_is_refused_and_the_recipe_stays_as_it_was(recipe, bad, message):
    before = copy.deepcopy(recipe)
    with pytest.raises(ValueError, match=message):
        apply(recipe, **bad)
    assert recipe == before


def test_a_megatron_recipe_is_refused():
    with pytest.raises(ValueError, match=r"Megatron recipe.*HFAutoModelForCausalLM"):
        apply(llm.recipes.llama3_8b.finetune_recipe())


def test_the_strategy_refuses_a_megatron_model_that_an_override_gives_it():
    model = llm.LlamaModel(llm.Llama3Config8B(apply_rope_fusion=False))
    with pytest.raises(ValueError, match=r"this model is LlamaModel\. A Megatron model needs"):
        AutomodelStrategy().connect(model)


def test_another_model_is_refused(recipe):
    recipe.model = nemo_run.Config(llm.GPTModel)
    with pytest.raises(ValueError, match=r"model is GPTModel.*HFAutoModelForCausalLM"):
        apply(recipe)


def test_what_is_no_recipe_is_refused(recipe):
    with pytest.raises(ValueError, match="Trainer is not a recipe"):
        apply(recipe.trainer)
