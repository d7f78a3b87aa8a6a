"""The figures are compared with a count of the router's own choices in one plain process."""

import copy
import io
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from transformers import AutoModelForSeq2SeqLM

from lightning_safety import FSDP2SafeStrategy, RouterMonitor
from lightning_safety.compat.transformers.masks import can_defer_masks
from lightning_safety.measure.expert_load import ExpertLoad
from lightning_safety.measure.gradients import block_of
from lightning_safety.report.reading import read_run
from tests.parallel.experts.cases import EP, STACKS, adapted, needs_interface
from tests.parallel.test_compile import record_graphs
from tests.support import models, monitored, parity, qlora, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

EXPERTS, STEPS, EVERY = 16, 4, 2
UNPADDED = {"padding_free": True} if can_defer_masks() else {}  # from transformers 4.53 on


def mixtral():
    return models.model("mixtral", num_local_experts=EXPERTS, sliding_window=None)


def checkpointed(reentrant):
    model = mixtral()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def compiled():
    model = checkpointed(reentrant=False)
    model.compile(backend="aot_eager")
    return model


def two_calls(model, batch):
    """Neither has the batch's shape. The pass before them trains nothing."""
    with torch.no_grad():
        model(torch.full_like(batch["input_ids"], 5))
    return sum(parity.model_loss(model, {name: rows[i : i + 1] for name, rows in batch.items()}) for i in range(2))


def count_by_hand(build, rows):
    """Each row by itself, cut to its real tokens. The runs have a learning rate of 0."""
    model, counts, figures = build(), defaultdict(lambda: np.zeros(EXPERTS)), {}

    def count(block, router, args, output):
        has_choices = isinstance(output, tuple) and not output[-1].is_floating_point()
        logits = output[-1] if isinstance(output, tuple) else output
        for expert in (output[-1] if has_choices else logits.topk(model.config.num_experts_per_tok).indices).flatten():
            counts[block][expert] += 1

    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_hook(partial(count, f"model.{block_of(name)}"))
    window = len(rows) // STEPS * EVERY
    for start in range(0, len(rows), window):
        counts.clear()
        for row in rows[start : start + window]:
            model(row["input_ids"][row["attention_mask"] == 1][None])
        loads = {f"moe/max_load/{block}": c.max() / c.mean() for block, c in counts.items()}
        worst = {
            "moe/max_load": max(loads.values()),
            "moe/dead_fraction": max((c == 0).mean() for c in counts.values()),
        }
        figures[start // window * EVERY + EVERY - 1] = pytest.approx(loads | worst)
    return figures


class Validated(parity.Task):
    def validation_step(self, batch):
        parity.model_loss(self.model, batch)


def fit(options, build, rows, step=parity.model_loss, **settings):
    """``options`` are our strategy's, or the name of another."""
    is_ours = isinstance(options, dict)
    index, count = parity.data_ranks(options if is_ours else {})
    loader = parity.loader([default_collate(rows[at : at + 2]) for at in range(0, len(rows), 2)][index::count])
    trainer = ranks.trainer(
        strategy=FSDP2SafeStrategy(**options, verify=False) if is_ours else options,
        logger=monitored.Memo(),
        **{
            "callbacks": [RouterMonitor()],
            "log_every_n_steps": EVERY,
            "max_epochs": 1,
            "use_distributed_sampler": False,
        }
        | settings,
    )
    trainer.fit(Validated(build(), step, partial(torch.optim.SGD, lr=0)), loader, loader)
    logged = trainer.logger.steps.items()
    return {step: {key: value for key, value in metrics.items() if key.startswith("moe/")} for step, metrics in logged}


def compare(cases, references=None):
    """``references`` has the model to count by hand, where that is built in another way."""
    rows = models.rows(4 * STEPS, length=13)
    for options, build, *step in cases:
        accumulate = 2 // parity.data_ranks(options if isinstance(options, dict) else {})[1]
        found = fit(options, build, rows, *step, accumulate_grad_batches=accumulate, val_check_interval=accumulate)
        assert found == count_by_hand((references or {}).get(build, build), rows), (options, build)


def test_figures_equal_a_count_by_hand_in_every_layout():
    layouts = [{}, TP, SP | RECOMPUTE, CP, CP | UNPADDED]
    cases = [("ddp_find_unused_parameters_true", mixtral, two_calls), *((layout, mixtral) for layout in layouts)]
    ranks.run(2, compare, cases)


def llama4():
    model = models.model("llama4_text", num_local_experts=EXPERTS, intermediate_size_mlp=48, use_cache=False)
    generator = torch.Generator().manual_seed(0)
    for stacked in (weight for weight in model.parameters() if weight.ndim == 3):  # 4.51 leaves them uninitialised
        torch.nn.init.normal_(stacked, std=0.1, generator=generator)
    return model


def test_recomputation_counts_once_and_a_router_without_the_experts_interface_is_heard():
    builds = [partial(checkpointed, True), partial(checkpointed, False), llama4]
    ranks.run(1, compare, [("auto", build) for build in builds])


@pytest.mark.slow
def test_figures_hold_with_tensor_and_context_parallelism_together():
    ranks.run(4, compare, [(SP | CP, mixtral), (TP | CP, mixtral), (SP | UNPADDED, mixtral)])


def on_experts(build=mixtral):
    return adapted(build, parameters=STACKS)


@needs_interface
def test_figures_hold_under_expert_parallelism_with_adapters_on_the_experts():
    ranks.run(2, compare, [(EP | RECOMPUTE, on_experts)])


def compare_in_4_bits(folder, layouts):
    ours = partial(on_experts, partial(qlora.by_us, folder, qlora.four_bit()))
    theirs = partial(on_experts, partial(qlora.by_transformers, folder, qlora.four_bit(), experts=True))
    compare([(layout, ours) for layout in layouts], {ours: theirs})


@pytest.mark.slow
@needs_interface
def test_figures_hold_under_expert_parallelism_in_the_other_layouts_and_in_4_bits(tmp_path):
    ranks.run(4, compare, [(EP | SP, mixtral), (EP | TP, on_experts), (EP | CP | UNPADDED, mixtral), (SP, on_experts)])
    pytest.importorskip("bitsandbytes")
    mixtral().save_pretrained(tmp_path)
    ranks.run(2, compare_in_4_bits, tmp_path, [EP, TP])


def with_copies(model, batch):
    """As a moving-average teacher is made, and as a script saves a whole model."""
    torch.save(model, stream := io.BytesIO())
    assert b"lightning_safety" not in stream.getvalue()
    copy.deepcopy(model)(torch.full_like(batch["input_ids"], 5))
    return parity.model_loss(model, batch)


def test_a_copy_or_a_pickle_of_the_model_is_not_watched():
    ranks.run(1, compare, [("auto", mixtral, with_copies)])


def switch():
    sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "router_jitter_noise": 0.0}
    return models.model("switch_transformers", auto=AutoModelForSeq2SeqLM, **sizes, **sparse)


def compare_one_hot():
    model, rows = switch(), models.rows(4, kind="full")
    figures = fit("auto", switch, rows, limit_val_batches=0)[1]
    logits = []
    model.encoder.block[1].layer[-1].mlp.router.classifier.register_forward_hook(lambda *call: logits.append(call[-1]))
    model(**default_collate(rows))
    counts = logits[0].argmax(-1).flatten().bincount(minlength=4)
    assert figures["moe/max_load/model.encoder.block.1"] == pytest.approx(counts.max() / counts.float().mean())


@needs_interface
def test_one_hot_choices_are_not_taken_for_numbers_of_experts():
    ranks.run(1, compare_one_hot)


def compare_compiled():
    compare([("ddp_find_unused_parameters_true", compiled)], {compiled: mixtral})
    graphs = record_graphs()
    options = {"compile": True} | RECOMPUTE
    compare([(options, mixtral)])
    watched = len(graphs)
    fit(options, mixtral, models.rows(4 * STEPS, length=13), callbacks=[], val_check_interval=1)
    return watched, len(graphs) - watched


@pytest.mark.slow
@needs_interface
def test_compiled_models_are_counted_too_with_no_more_graphs():
    watched, unwatched = ranks.run(2, compare_compiled)[0]
    assert 0 < watched <= unwatched


def collapsed():
    model = mixtral()
    model.model.layers[1].post_attention_layernorm.weight.data.zero_()  # all tokens look alike to the router
    return model


def warned_of(build):
    monitor = RouterMonitor()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = fit("auto", build, models.rows(40), limit_val_batches=0, callbacks=[monitor])
    said = [str(each.message) for each in caught if "routing" in str(each.message)]
    assert [event.message for event in read_run(Path.cwd()).events if event.kind == "warning"] == said
    return said, figures, monitor._summary()


def test_one_warning_names_the_layer_that_has_collapsed():
    (warning,), figures, summary = ranks.run(1, warned_of, collapsed)[0]
    assert summary == "Routers: collapsed in model.model.layers.1"
    assert "model.model.layers.1 has collapsed" in warning
    assert (figures[1]["moe/max_load"], figures[1]["moe/dead_fraction"]) == (EXPERTS / 2, 1 - 2 / EXPERTS)
    assert ranks.run(1, warned_of, mixtral)[0][0] == []


def hooks_of_a_dense_model():
    def step(model, batch):
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
        return parity.model_loss(model, batch)

    return fit("auto", models.model, models.rows(4), step, limit_val_batches=0)


def test_a_dense_model_gets_no_hook_and_no_figure():
    assert ranks.run(1, hooks_of_a_dense_model) == [{}]


@pytest.mark.parametrize(("experts", "per_token"), [(2, 1), (4, 2), (8, 2), (128, 8), (256, 1)])
def test_an_even_router_is_not_taken_for_collapsed_on_the_fewest_tokens_that_are_judged(experts, per_token):
    generator, tokens = np.random.default_rng(0), max(64, 8 * experts // per_token)
    for _ in range(50):
        chosen = generator.random((tokens, experts)).argsort()[:, :per_token]
        load = ExpertLoad(np.bincount(chosen.flatten(), minlength=experts), tokens)
        assert load.is_enough_to_judge
        assert load.collapse() is None


def test_many_experts_of_which_few_work_have_collapsed():
    assert "in effect 12.0 of its 128" in ExpertLoad(np.array([200] * 12 + [0] * 116), 300).collapse()
