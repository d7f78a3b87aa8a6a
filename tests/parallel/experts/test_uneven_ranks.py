"""A rank that does not run a model still serves the other ranks' tokens, or all are told why it cannot."""

import os
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.parallel.experts.cases import (
    EP,
    QUICK,
    STACKS,
    adapted,
    experts_of,
    mixtral,
    needs_interface,
    run,
    three_steps,
)
from tests.strategies.test_evaluation import Generating, continuation
from tests.support import models, parity, ranks
from tests.support.layouts import RECOMPUTE, TP


def as_often_as_the_batch_says(model, batch):
    """No forward, one or two, and the last of those may not count."""
    calls, counted = batch.pop("calls")[0].tolist()
    losses = [parity.model_loss(model, {name: rows[[row]] for name, rows in batch.items()}) for row in range(calls)]
    return sum(losses[:counted], torch.zeros((), device=model.device, requires_grad=True))


def unevenly(options, build=mixtral):
    plans = {2: [(1, 1), (0, 0), (1, 1), (2, 2), (2, 1), (1, 1)], 4: [(1, 1), *[(0, 0)] * 4, (2, 2), (1, 1), (2, 1)]}
    plan = plans[parity.data_ranks(options)[1]]
    rows = [row | {"calls": torch.tensor(plan[index // 2])} for index, row in enumerate(models.rows(2 * len(plan)))]
    options = options | QUICK | {"loss_weighting": "batch"}
    parity.assert_parity(options, build=build, rows=rows, step=as_often_as_the_batch_says, mean_of_means=True)


def generating():
    rank = int(os.environ["RANK"])
    batch = {"prompt": models.rows(2, kind="full")[rank]["input_ids"][None], "lengths": [[2], [4, 3]][rank]}
    module, trainer = Generating(mixtral()), parity.trainer(EP | RECOMPUTE | QUICK)
    trainer.fit(module, parity.loader([default_collate(models.rows())] * 2), parity.loader([batch]))
    plain = mixtral().eval()
    plain.load_state_dict(parity.whole_weights(module.model))
    assert module.generated == [continuation(plain, batch["prompt"].cpu(), tokens) for tokens in batch["lengths"]]


def test_ranks_that_run_the_model_unequally_often_in_training_and_in_generation():
    run(2, {"recomputed": partial(unevenly, EP | RECOMPUTE), "generate": generating})


def generates_first(model, batch):
    """A rank that has begun to generate serves the forward that the last steps led the others to expect."""
    if batch.pop("generates")[0]:
        model.eval().generate(batch["input_ids"][:1, :3], max_new_tokens=2, do_sample=False)
        model.train()
    return parity.model_loss(model, batch)


def with_a_late_generation():
    rows = [row | {"generates": index == 20} for index, row in enumerate(models.rows(24))]
    parity.assert_parity(EP | RECOMPUTE | QUICK, build=mixtral, rows=rows, step=generates_first)


def only_the_last_norm_of_a_block_is_trained():
    """In the first block nothing that the experts touch needs a gradient, and yet the block is recomputed."""
    model = mixtral().requires_grad_(False)
    for block in model.model.layers:
        block.after = torch.nn.LayerNorm(32)
        block.mlp.register_forward_hook(lambda _, __, output, norm=block.after: norm(output))
    return model


@pytest.mark.slow
def test_with_adapters_frozen_blocks_and_more_ranks():
    on_experts = partial(adapted, modules=(), parameters=STACKS)
    run(
        2,
        {
            "kept": partial(unevenly, EP),
            "generating": with_a_late_generation,
            "on attention": partial(unevenly, EP | RECOMPUTE, adapted),
            "on experts": partial(unevenly, EP | RECOMPUTE, on_experts),
            "frozen": partial(unevenly, EP | RECOMPUTE, only_the_last_norm_of_a_block_is_trained),
        },
    )
    run(4, {"a whole group idle": partial(unevenly, EP | RECOMPUTE), "tp": partial(unevenly, EP | TP, on_experts)})


def fails(error, words, build, step):
    trainer = parity.trainer(EP | QUICK)
    with pytest.raises(error, match=words):
        trainer.fit(parity.Task(build(), step), parity.loader([default_collate(models.rows(2))]))


def without_adapters_on_rank_0(model, batch):
    if os.environ["RANK"] == "0":
        model.base_model.disable_adapter_layers()
    return parity.model_loss(model, batch)


def recomputed_on_rank_0():
    model = mixtral()
    if os.environ["RANK"] == "0":
        model.gradient_checkpointing_enable()
    return model


def called_twice():
    model = mixtral()
    experts_of(model)[0].register_forward_hook(lambda experts, args, output: output + experts.forward(*args))
    return model


def differentiated_twice(model, batch):
    embedded = model.get_input_embeddings()(batch["input_ids"])
    loss = model(inputs_embeds=embedded, labels=batch["labels"]).loss
    return loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (RanksOutOfStep, "adapters that are active", partial(adapted, parameters=STACKS), without_adapters_on_rank_0),
        (RanksOutOfStep, "whether this block is recomputed", recomputed_on_rank_0, parity.model_loss),
        (ValueError, "layers.0.mlp.experts did not run exactly once", called_twice, parity.model_loss),
        (ValueError, "create_graph=True.*without expert_parallel_size", mixtral, differentiated_twice),
    ],
    ids=["adapters", "recomputation", "two calls", "second derivative"],
)
def test_what_cannot_be_served_is_named_on_every_rank(case):
    run(2, {"it": partial(fails, *case)})


def with_its_own_checkpoints():
    model = mixtral()
    for block in model.model.layers:
        block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=False)
    return model


def evenly_and_then_unevenly():
    three_steps(EP, with_its_own_checkpoints)
    print("exact while even", flush=True)
    unevenly(EP, with_its_own_checkpoints)


@pytest.mark.slow
@needs_interface
def test_a_checkpoint_of_the_users_that_a_serving_rank_cannot_follow_is_named():
    sender, _ = ranks.launch(2, evenly_and_then_unevenly)
    assert "exact while even" in sender.output
    assert "experts is recomputed by a checkpoint of your own" in sender.error
