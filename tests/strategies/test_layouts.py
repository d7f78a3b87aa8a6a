"""Every layout makes the weight update of one plain process."""

import os
import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor

from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP


def check(options, family="llama", config=None, kind="right", length=14, **settings):
    count = 4 * parity.data_ranks(options)[1] * settings.get("accumulate_grad_batches", 1)
    build = partial(models.model, family, **(config or {}))
    parity.assert_parity(options, build=build, rows=models.rows(count, length, kind), **settings)


def check_random_layouts(seed, size):
    choose = random.Random(seed).choice
    for _ in range(4):
        tensor = choose([1, 2])
        context = choose([n for n in (1, 2, 4) if size % (tensor * n) == 0])
        options = {
            "tensor_parallel_size": tensor,
            "context_parallel_size": context,
            "replicate_size": choose([n for n in (1, 2) if size % (tensor * context * n) == 0]),
            "sequence_parallel": tensor > 1 and choose([False, True]),
            "activation_checkpointing": choose([False, True, "selective"]),
            "reshard_after_forward": choose([False, True]),
            "cpu_offload": choose([False, True]),
        }
        case = {
            "family": choose(["llama", "mistral", "qwen3", "phi3", "gpt_neox"]),
            "kind": choose(["right", "left", "packed", "full"]),
            "length": choose(range(4, 20)),
            "accumulate_grad_batches": choose([1, 2]),
            "gradient_clip_val": choose([None, 0.3]),
        }
        print(options, case)
        check(options, **case)


@pytest.mark.parametrize(("seed", "size"), [(0, 2), (1, 2), (2, 4), (3, 4)])
def test_random_layouts_lengths_and_masks(seed, size):
    ranks.run(size, check_random_layouts, seed, size)


STRUCTURES = {
    "tied embeddings, odd vocabulary": (SP, "llama", {"tie_word_embeddings": True, "vocab_size": 101}),
    "biases": (SP, "llama", {"attention_bias": True, "mlp_bias": True}),
    "fused projections": (SP, "phi3", {}),
    "norms on heads": (TP, "qwen3", {}),
    "soft-capping": (CP, "gemma2", {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"}),
    "one key head": (CP, "llama", {"num_key_value_heads": 1}),
    "odd heads": (CP, "llama", {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 3}),
    "a router's loss": (CP, "mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "learned positions": (CP, "gpt2", {}),
}


@pytest.mark.parametrize("case", STRUCTURES.values(), ids=STRUCTURES)
def test_model_structures(case):
    ranks.run(2, check, *case, kind="left", length=13)


def test_tensor_sequence_and_context_parallelism_together():
    ranks.run(4, check, SP | CP | RECOMPUTE, "mistral", kind="packed", length=13)


def with_lora(reentrant=False):
    model = models.model(attention_bias=True)
    if reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def check_lora(options):
    builds = iter([partial(with_lora, reentrant=True), with_lora])  # the plain reference would get no gradients
    parity.assert_parity(options, build=lambda: next(builds)())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SP], ids=["dp", "sp"])
def test_lora_gets_its_gradients_under_reentrant_checkpointing(options):
    ranks.run(2, check_lora, options)


def check_unseeded(options):
    seeds = iter([int(os.environ["RANK"]), 0])
    parity.assert_parity(options, build=lambda: models.model(seed=next(seeds)))


@pytest.mark.parametrize("options", [{"replicate_size": 2}, TP | OFFLOAD], ids=["replicas", "tp"])
def test_rank_zeros_initial_weights_count(options):
    ranks.run(2, check_unseeded, options)


def watch_a_block():
    model, seen = models.model(), []
    for module in model.model.layers[0].modules():
        module.register_forward_pre_hook(
            lambda module, args, kwargs: seen.extend(
                (type(tensor), tensor.is_contiguous(), tensor.dtype)
                for tensor in (*args[:1], kwargs.get("hidden_states"), getattr(module, "weight", None))
                if tensor is not None and module is not model.model.layers[0]
            ),
            with_kwargs=True,
        )
    shapes = []
    model.model.layers[0].register_forward_hook(lambda *hook: shapes.append(hook[2][0].shape[-2]))
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[-1]))
    batch = torch.utils.data.default_collate(models.rows(2, 13, "packed"))
    module = parity.Task(model, unchanged_by)
    parity.trainer(SP | CP | RECOMPUTE, precision="bf16-mixed").fit(module, parity.loader([batch]))
    held = sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return set(seen), set(shapes), held


def unchanged_by(model, batch):
    versions = {name: (tensor._version, tensor.clone()) for name, tensor in batch.items()}
    loss = parity.model_loss(model, batch)
    assert all(batch[name]._version == v and batch[name].equal(copy) for name, (v, copy) in versions.items())
    return loss


def test_the_work_is_split_and_kernels_get_plain_contiguous_tensors_of_the_compute_dtype():
    for seen, shapes, held in ranks.run(4, watch_a_block):
        assert seen == {(torch.Tensor, True, torch.bfloat16)}
        assert shapes == {16 // 4, models.SMALL["intermediate_size"] // 2}
        assert 0.25 <= held < 0.26  # tensor-parallel ranks each keep the blocks' norms


def compare_hidden_states():
    batch = torch.utils.data.default_collate(models.rows(2, 13))
    expected = models.model()(**batch, output_hidden_states=True)

    def step(model, batch):
        output = model(**batch, output_hidden_states=True)
        got = [tensor.cpu() for tensor in (output.logits, *output.hidden_states)]
        torch.testing.assert_close(got, [expected.logits, *expected.hidden_states], atol=1e-4, rtol=1e-4)
        return output.loss

    parity.trainer(SP).fit(parity.Task(models.model(), step), parity.loader([batch]))


def test_the_step_sees_whole_logits_and_hidden_states():
    ranks.run(2, compare_hidden_states)


def check_each(*cases):
    for options, config in cases:
        check(options, config=config, kind="left", length=19, accumulate_grad_batches=2, gradient_clip_val=0.3)


@pytest.mark.slow
def test_four_tensor_parallel_ranks():
    four, heads = {"tensor_parallel_size": 4}, {"num_attention_heads": 8, "num_key_value_heads": 4}
    ranks.run(4, check_each, (four, heads | {"attention_bias": True}), (SP | four | RECOMPUTE, heads))


@pytest.mark.slow
def test_data_tensor_and_context_parallelism_together_on_eight_ranks():
    replicated = TP | CP | {"replicate_size": 2, "fused_loss": True}
    ranks.run(8, check_each, (SP | CP | RECOMPUTE, {}), (replicated, {"tie_word_embeddings": True}))
