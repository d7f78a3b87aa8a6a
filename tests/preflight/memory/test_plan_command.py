import json

import pytest

from lightning_safety.cli import main
from lightning_safety.compat.transformers.masks import can_defer_masks

JOB = {"--devices": 64, "--gpu-memory": 80, "--tp-size": 4, "--seq-length": 4096, "--micro-batch-size": 2}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 24}
LLAMA |= {"num_attention_heads": 32, "vocab_size": 50260}


@pytest.fixture
def plan(tmp_path, capfd):
    def run(*flags, **settings):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | settings))
        status = main(["plan", str(tmp_path), *(f"{flag}={value}" for flag, value in JOB.items()), *map(str, flags)])
        return status, *capfd.readouterr()

    return run


def test_a_job_that_fits_is_accepted_with_its_breakdown_and_assumptions(plan):
    status, output, errors = plan()
    assert (status, errors) == (0, "")
    for word in (
        "weights",
        "gradients",
        "optimizer",
        "activations",
        "logits",
        "buffers",
        "bf16-mixed",
        "AdamW",
        "Fits",
    ):
        assert word in output
    assert f"overflow limit: {2**31 // (8 * 4096 * 64):,} rows" in output


@pytest.mark.slow
def test_a_job_that_does_not_fit_gets_advice_that_holds(plan):
    status, output, _ = plan("--micro-batch-size=32", "--json")
    answer = json.loads(output)
    assert (status, answer["fits"]) == (1, False)
    assert sum(answer["breakdown"].values()) == pytest.approx(answer["gpu_gib"])
    assert answer["breakdown"]["logits"] == pytest.approx(3 * 4 * 32 * 4096 * 50260 / 2**30)  # three in float32

    largest = answer["largest_micro_batch_size"]
    assert plan(f"--micro-batch-size={largest}")[0] == 0
    assert (largest + 1) / 32 * answer["gpu_needed_gib"] > 0.95 * 80
    flags = answer["layouts"][0]["flags"]
    assert "--fused-loss" in flags
    assert "--cpu-offload" not in flags
    assert plan("--micro-batch-size=32", *flags)[0] == 0


def test_state_that_no_gpu_can_hold_is_sent_to_the_host(plan):
    status, output, _ = plan("--devices=1", "--tp-size=1", "--gpu-memory=12", "--seq-length=128")
    assert status == 1
    assert "No micro-batch fits" in output
    assert "\n  --cpu-offload (needs" in output


@pytest.mark.slow
def test_a_row_too_long_for_recomputation_alone_is_offered_offloading(plan):
    unpadded = ["--padding-free"] * can_defer_masks()  # from transformers 4.53 on
    job = ["--devices=1", "--tp-size=1", "--micro-batch-size=1", "--seq-length=400000", *unpadded]
    status, output, _ = plan(*job, "--fused-loss", "--enable-grad-ckpt", "--json")
    answer = json.loads(output)
    layout = answer["layouts"][0]
    assert (status, layout["flags"]) == (1, ["--offload-activations", "--fused-loss", *unpadded])
    assert layout["host_gib"] - answer["host_gib"] == pytest.approx(24 * 400_000 * 2048 * 2 / 2**30, rel=0.03)
    assert ("padding_free has nothing to drop" in answer["assumptions"][-1]) == bool(unpadded)
    assert plan(*job, *layout["flags"])[0] == 0


@pytest.mark.parametrize(
    ("flags", "settings", "cause"),
    [
        (["--devices=6"], {}, "does not divide the number of ranks, 6"),
        (["--devices=6", "--tp-size=3"], {}, "does not divide LlamaForCausalLM's 32"),
        (["--tp-size=1", "--sequence-parallel"], {}, "tensor_parallel_size is 1"),
        (["--micro-batch-size=0"], {}, "whole number"),
        (["--gpu-memory=nan"], {}, "GiB"),
        (["--precision=fp8"], {}, "bf16-mixed"),
        (["--seq-length=99999999999"], {}, "up to 4,194,304 tokens"),
        ([], {"hidden_act": "no-such-function"}, "no-such-function"),
        ([], {"model_type": "vit"}, "no language model"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(plan, flags, settings, cause):
    status, output, errors = plan(*flags, **settings)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
