"""Predictions against real tensors, as torch's profiler counts them."""

from collections import Counter

import pytest

from benchmarks import memory_plan
from benchmarks.memory_plan import Case
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.structure import find_stacks
from lightning_safety.preflight.memory import prediction
from lightning_safety.preflight.memory.prediction import GIB, OPTIMIZERS, PlannedJob
from lightning_safety.preflight.source import build_model
from tests.support import models, ranks


def predicted(config, rows, length, devices=1, precision="32-true", job=None, **layout):
    with prediction.predictor(build_model(config)) as predict:
        return predict(
            PlannedJob(Options(precision=precision, **layout), devices, 80 * GIB, rows, length, **(job or {}))
        )


@pytest.mark.parametrize(
    "case",
    [
        *memory_plan.CPU_CASES[0:4:3],
        Case("wordy toy Qwen2", 2, 256, {"fused_loss": True}, precision="32-true"),
        Case("deep toy Llama", 1, 64, precision="32-true", lora_rank=8),
        Case("toy Mixtral", 1, 128, accumulation=2, precision="32-true"),
        Case("toy Mixtral", 1, 8, precision="32-true"),  # the optimizer's step is the peak
    ],
    ids=lambda case: case.name,
)
def test_the_prediction_is_the_peak_of_real_tensors(case):
    (real,) = ranks.run(1, memory_plan.peak_on_cpu, case)
    assert memory_plan.predict(case)["gpu_gib"] == pytest.approx(real, rel=0.03)


def test_a_fused_optimizer_needs_no_temporaries():
    config = models.config(intermediate_size=512, num_hidden_layers=8)
    plain, fused = (predicted(config, 1, 2, job={"optimizer": OPTIMIZERS[name]}) for name in ("adamw", "adamw-fused"))
    assert (plain.phase, plain.breakdown["optimizer"]) == ("optimizer step", 3 * plain.breakdown["weights"])
    assert fused.breakdown["optimizer"] == 2 * fused.breakdown["weights"]


def test_leaving_out_like_layers_changes_nothing(monkeypatch):
    config = models.config("gemma2", num_hidden_layers=8)  # sliding and full attention take turns
    layout = {"devices": 4, "precision": "bf16-mixed", "tensor_parallel_size": 2, "sequence_parallel": True}
    thinned = predicted(config, 4, 64, **layout)
    monkeypatch.setattr(prediction, "thin", lambda model: Counter(list(find_stacks(model)[0].blocks)))
    assert thinned.peak == pytest.approx(predicted(config, 4, 64, **layout).peak, rel=0.01)


def test_a_recurrent_model_is_traced_on_short_rows_with_the_same_result(monkeypatch):
    config = models.config("mamba", num_hidden_layers=1)
    monkeypatch.setattr(prediction, "_FOLDED_LENGTH", 12)
    whole = predicted(config, 64, 24)
    monkeypatch.setattr(prediction, "_PATIENCE", 10)
    assert predicted(config, 64, 24).peak == pytest.approx(whole.peak, rel=0.1)


def test_offloading_moves_the_state_from_the_gpu_to_the_host():
    config = models.config(hidden_size=128, intermediate_size=512)
    plain, offloaded = (predicted(config, 1, 8, devices=2, cpu_offload=switch) for switch in (False, True))
    assert offloaded.breakdown["weights"] == offloaded.breakdown["optimizer"] == 0
    state = 4 * plain.breakdown["weights"] * 2  # weights, gradients and two moments, of two ranks
    assert state <= offloaded.host - plain.host <= 1.5 * state


def test_offloaded_block_inputs_count_on_the_host_and_not_on_the_gpu():
    def predict(layers, checkpointing):
        return predicted(models.config(num_hidden_layers=layers), 2, 1024, activation_checkpointing=checkpointing)

    # With few layers the gradients are small, and the peak may come at another moment of backward.
    kept, deep, deeper = predict(16, True), predict(16, "offload"), predict(64, "offload")
    assert deep.host - kept.host == 16 * 2 * 1024 * 32 * 4
    assert deeper.breakdown["activations"] == pytest.approx(deep.breakdown["activations"], rel=0.01)


def test_a_rank_needs_memory_for_its_own_tokens_alone():
    heads = {"head_dim": 32, "num_attention_heads": 16, "num_key_value_heads": 16}
    config = models.config(hidden_size=512, intermediate_size=2048, **heads)
    alone, split = (
        predicted(
            config, 1, 1024 * size, 16, context_parallel_size=size, fused_loss=True, activation_checkpointing=True
        )
        for size in (1, 16)
    )
    assert split.breakdown["activations"] < 1.15 * alone.breakdown["activations"]


def test_rows_beyond_the_learned_positions_are_refused():
    with pytest.raises(ValueError, match=r"rows of 65 tokens.*table of 64"):
        predicted(models.config("gpt2"), 1, 65)
