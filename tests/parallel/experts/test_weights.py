"""Experts that are cut in two dimensions are saved, loaded, stepped and read like any other weight."""

import copy
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_safety.checkpoint.hf.export import export
from lightning_safety.parallel.four_bit.marks import mark_model
from tests.checkpoint import test_pretrained as loading
from tests.checkpoint import test_save_pretrained as saving
from tests.parallel.experts.cases import (
    EP,
    STACKS,
    adapted,
    exact,
    experts_of,
    gpt_oss,
    mixtral,
    needs_interface,
    run,
    three_steps,
)
from tests.strategies.test_optimizers import train_and_resume
from tests.support import models, parity, qlora, training
from tests.support.layouts import OFFLOAD, RECOMPUTE, TP
from tests.support.traffic import Traffic

FEW = {"family": "mixtral", "num_local_experts": 2}


def resumes(path, first, *others, **sizes):
    """Weights and Adam's moments come back bit for bit in each of the other layouts."""
    (trainer := training.trainer(layout=first, max_steps=1)).fit(training.Module(**FEW | sizes), training.loader())
    trainer.save_checkpoint(path)
    saved = training.state(trainer)
    for layout in others:
        resumed = training.trainer(layout=layout, max_steps=1)
        resumed.fit(training.Module(seed=1, **FEW | sizes), training.loader(), ckpt_path=path)
        assert training.differences(saved, training.state(resumed)) == [], layout
    if training.rank() == 0:
        export(path, path.with_suffix(""))
        for name, weight in AutoModelForCausalLM.from_pretrained(path.with_suffix("")).named_parameters():
            assert (training.whole(weight) == saved[f"model.{name}"]).all(), name


def few_experts_fill_all_ranks(options):
    module = three_steps(options, partial(gpt_oss, num_local_experts=2), gradient_clip_val=0.1)
    for experts in experts_of(module):
        assert {weight.numel() // weight.to_local().numel() for weight in experts.parameters()} == {4}


def test_two_experts_on_four_ranks_resume_in_another_layout(tmp_path):
    run(4, {"resume": partial(resumes, tmp_path / "a.ckpt", EP, {})})


def indivisible(**changes):
    """Neither 3 ranks nor 6 divide a dimension of its experts."""
    return mixtral(**{"num_local_experts": 2, "intermediate_size": 40} | changes)


def uneven_rows_fill_all_ranks(options, build=indivisible, **settings):
    module = three_steps(options, build, gradient_clip_val=0.1, **settings)
    for weight in (weight for weight in module.parameters() if weight.ndim == 3):
        assert 0.9 < weight.to_local().numel() * module.trainer.world_size / weight.numel() < 1.1
    return module


def takes_new_data():
    model = uneven_rows_fill_all_ranks(RECOMPUTE, accumulate_grad_batches=2).model
    for weight in experts_of(model)[0].parameters():
        weight.data = torch.linspace(-1, 1, weight.numel()).view(weight.shape)
    (plain := indivisible()).load_state_dict(parity.whole_weights(model))
    with torch.no_grad():
        torch.testing.assert_close(model(saving.TOKENS.to(model.device)).logits.cpu(), plain(saving.TOKENS).logits)


def test_experts_fill_ranks_that_divide_none_of_their_dimensions():
    run(3, {"trained, then written": takes_new_data})


@pytest.mark.slow
@needs_interface
def test_uneven_rows_beside_the_other_options(tmp_path):
    indivisible().save_pretrained(tmp_path / "stored")
    fused = partial(torch.optim.AdamW, lr=1e-3, eps=1e-3, fused=True)
    cases = {
        "offload": partial(uneven_rows_fill_all_ranks, OFFLOAD, optimizer=fused),
        "adapted": partial(uneven_rows_fill_all_ranks, {}, partial(adapted, indivisible, parameters=STACKS)),
        "load": partial(loading.compare, partial(loaded, tmp_path / "stored"), {}),
        "resume": partial(resumes, tmp_path / "a.ckpt", {}, {}, {"replicate_size": 3}, intermediate_size=40),
    }
    if find_spec("bitsandbytes"):
        from tests.parallel.test_four_bit import check

        indivisible(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "blocks")
        cases["4 bits"] = partial(check, tmp_path / "blocks", {}, qlora.four_bit())
    run(3, cases)
    layouts = {"ep": EP | {"verify": True}, "tp": TP}
    run(6, {name: partial(uneven_rows_fill_all_ranks, layout) for name, layout in layouts.items()})


def moves_a_third_of_the_bytes():
    build, moved = partial(mixtral, num_local_experts=32), []
    for options in ({}, {"expert_parallel_size": 4}):
        three_steps(options, build, callbacks=[traffic := Traffic(1)])
        moved.append(traffic.bytes)
    assert moved[0] > 3 * 4 * sum(weight.numel() for weight in experts_of(build())[0].parameters()) * 2
    assert 0 < moved[1] <= moved[0] / 3


@pytest.mark.slow
@needs_interface
def test_on_four_ranks(tmp_path):
    mixtral(num_local_experts=2).save_pretrained(tmp_path / "stored")
    lora = saving.lora("q_proj", target_parameters=STACKS)
    run(
        4,
        {
            "plain": partial(few_experts_fill_all_ranks, {}),
            "tp": partial(few_experts_fill_all_ranks, TP),
            "ep": partial(few_experts_fill_all_ranks, EP),
            "bytes": moves_a_third_of_the_bytes,
        },
    )
    run(
        4,
        {
            "resume": partial(resumes, tmp_path / "a.ckpt", TP, EP | TP, EP | {"replicate_size": 2}),
            "load": partial(loading.compare, partial(loaded, tmp_path / "stored"), EP | {"verify": False}),
            "merge": partial(saving.merge_and_go_on, tmp_path / "merged", EP, lora, **FEW),
        },
    )


def loaded(folder, load):
    return load(folder)


def in_4_bits():
    model = mixtral(hidden_size=64, intermediate_size=64)
    mark_model(model, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True))
    return model


def adapts_a_4_bit_base(options, parameters):
    """The reference is the run without expert parallelism, which other tests compare with bitsandbytes."""

    def adapters(model):
        return {name: weight for name, weight in parity.whole_weights(model).items() if "lora" in name}

    build, trained = partial(adapted, in_4_bits, parameters=parameters), []
    batches = [default_collate(models.rows(2, seed=3 * training.rank() + step)) for step in range(3)]
    for layout in (EP | options, {}):
        parity.trainer(layout).fit(module := parity.Task(build()), parity.loader(batches))
        assert experts_of(module)[0].down_proj_codes.to_local().shape[0] == 2
        trained.append(adapters(module.model))
    parity.assert_same_update(adapters(build()), *trained, tolerance=1e-3)


def with_a_penalty(model, batch):
    return parity.model_loss(model, batch) + sum(weight.square().sum() for weight in model.parameters()) / 100


def with_a_hook():
    model = mixtral()
    experts_of(model)[0].down_proj.register_hook(
        lambda gradient: gradient * torch.arange(4.0).view(4, 1, 1).to(gradient)
    )
    return model


def scaled_by_expert():
    """Remote code may keep a number for each expert, as a parameter or as a buffer."""
    model = mixtral()

    class Scaled(type(experts_of(model)[0])):
        def forward(self, hidden_states, top_k_index, top_k_weights):
            return super().forward(hidden_states, top_k_index, top_k_weights * (self.gain * self.scale)[top_k_index])

    for experts in experts_of(model):
        experts.__class__, experts.gain = Scaled, torch.nn.Parameter(torch.linspace(1, 2, 4))
        experts.register_buffer("scale", torch.linspace(2, 0.5, 4))
    return model


def copy_computes_with_all_experts():
    model, plain = three_steps(EP).model, mixtral()
    plain.load_state_dict(parity.whole_weights(model))
    with torch.no_grad():
        logits = copy.deepcopy(model)(saving.TOKENS.to(model.device)).logits
        torch.testing.assert_close(logits.cpu(), plain(saving.TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    optimizers = ["Adafactor of transformers", *["AdamW8bit"] * bool(find_spec("torchao"))]
    cases = {
        "optimizers": partial(train_and_resume, tmp_path, optimizers, EP | {"verify": False}, {}, "mixtral"),
        "save_pretrained": partial(saving.save_after_fit, tmp_path / "saved", EP, family="mixtral"),
        "a penalty": exact(EP, step=with_a_penalty),
        "a hook": exact(EP, with_a_hook),
        "a number for each expert": exact(EP, scaled_by_expert),
        "a copy": copy_computes_with_all_experts,
    }
    if find_spec("bitsandbytes"):
        cases["4 bits"] = partial(adapts_a_4_bit_base, RECOMPUTE, None)
        cases["4 bits, adapted"] = partial(adapts_a_4_bit_base, {}, STACKS)
    run(2, cases)
