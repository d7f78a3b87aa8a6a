"""What a rank holds of a real model's experts, and what is refused. One process stands for all ranks."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, MixtralConfig

from lightning_safety.compat.torch.memory import fake_ranks
from lightning_safety.distributed.mesh import build_mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.parallelize import parallelize
from lightning_safety.parallel.plan.module import make_plan
from tests.parallel.experts.cases import EP, adapted, experts_of, gpt_oss, mixtral, needs_interface
from tests.support import models, ranks

HSDP = {"replicate_size": 2}


def share_of_mixtral(size, layout):
    """Rank 0's weights, padding included, over an even share. Layers are alike, and here outweigh the embeddings."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(MixtralConfig(num_hidden_layers=2))
    shapes, options = {name: weight.shape for name, weight in model.named_parameters()}, Options(**layout)
    with fake_ranks(size):
        parallelize(model, build_mesh(options.topology(0, size), torch.device("cpu")), options)
    assert {name: weight.shape for name, weight in model.named_parameters()} == shapes
    held = sum(weight.to_local().numel() for weight in model.parameters())
    return held / sum(shape.numel() for shape in shapes.values()) * size / options.replicate_size


def shares():
    eight, tensor = {"expert_parallel_size": 8}, {"tensor_parallel_size": 4}
    found = [share_of_mixtral(64, layout) for layout in ({}, eight, tensor, eight | tensor, HSDP, eight | HSDP)]
    return found + [share_of_mixtral(24, layout) for layout in ({}, eight)]  # which divide none of its dimensions


@needs_interface
def test_a_rank_holds_an_even_share_of_mixtral_8x7b_in_every_layout():
    assert ranks.run(1, shares) == [[pytest.approx(1, abs=0.01)] * 8]


def as_a_list():
    """As in transformers 4, and in much remote code."""
    model = mixtral()
    for block in model.model.layers:
        moe = getattr(block, "mlp", None) or block.block_sparse_moe
        moe.experts = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(4))
    return model


def with_two_stacks():
    model = mixtral()
    model.model.layers[1].more = experts_of(mixtral())[0]
    return model


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (models.model, EP, "LlamaForCausalLM has none. Leave it out"),
        (as_a_list, EP, r"experts of MixtralForCausalLM do not have.*pip install 'transformers>=5'"),
        *(
            pytest.param(*case, marks=needs_interface)
            for case in [
                (mixtral, {"expert_parallel_size": 3}, "not divide MixtralForCausalLM's 4 experts. Use 1 or 2 or 4"),
                (with_two_stacks, EP, "model.layers.1 has mlp.experts and more"),
                (mixtral, EP | {"wrap": ("MixtralExperts",)}, "wrap names the experts themselves"),
                (partial(adapted, gpt_oss, (), ["down_proj_bias"]), EP, "down_proj_bias spans them all"),
            ]
        ),
    ],
    ids=["dense", "no interface", "size", "two stacks", "wrap", "adapter on a bias"],
)
def test_a_model_whose_experts_cannot_be_shared_out_is_refused_with_what_would_work(build, options, words):
    with pytest.raises(ValueError, match=words):
        make_plan(build(), Options(**options))


def test_the_size_must_divide_the_data_and_context_ranks_of_a_replica():
    options = Options(expert_parallel_size=4, tensor_parallel_size=2, context_parallel_size=2, **HSDP)
    assert options.topology(0, 16).expert_size == 4
    with pytest.raises(ValueError, match=r"in a replica, 2, .* Set it to 1 or 2, or start a multiple of 16 ranks"):
        options.topology(0, 8)
    with pytest.raises(ValueError, match="expert_parallel_size must be a whole number"):
        Options(expert_parallel_size=0)
