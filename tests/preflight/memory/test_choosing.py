"""``lightning-safety plan`` without a micro-batch size."""

import json
import re
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers
from transformers import AutoConfig, LlamaForCausalLM

from benchmarks.memory_plan import Case, Training
from lightning_safety import FSDP2SafeStrategy
from lightning_safety.cli import main
from lightning_safety.compat.transformers.masks import can_defer_masks
from lightning_safety.parallel.options import Options
from lightning_safety.preflight.memory import advice, search
from lightning_safety.preflight.memory.layouts import cost
from lightning_safety.preflight.memory.prediction import PlannedJob, predictor
from lightning_safety.preflight.source import build_model
from tests.support import models, ranks

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def llama(*sizes, **settings):
    return AutoConfig.for_model("llama", **dict(zip(SIZES, sizes, strict=True)), **{"vocab_size": 128256} | settings)


LLAMA_8B, LLAMA_70B = llama(4096, 14336, 32, 32, 8), llama(8192, 28672, 80, 64, 8)
ONE_LAYER = llama(4096, 14336, 1, 32, 8)


@pytest.fixture
def plan(tmp_path, capfd):
    def run(config, devices, gib, length, *flags, as_json=True):
        config.save_pretrained(tmp_path)
        capfd.readouterr()
        job = [f"--devices={devices}", f"--gpu-memory={gib}", f"--seq-length={length}", *flags, *["--json"] * as_json]
        status = main(["plan", str(tmp_path), *job])
        output, errors = capfd.readouterr()
        assert bool(errors) == (status == 2), errors
        return status, errors or (json.loads(output) if as_json else output)

    return run


@pytest.fixture
def one_offer(monkeypatch):
    monkeypatch.setattr(advice, "_MOST_OFFERS", 1)


def assert_offers_hold(plan, job, answer):
    """Asked about an offer alone, ``plan`` gives the same figures, and finds one more row too much."""
    assert answer["layouts"]
    for offer in answer["layouts"]:
        rows = offer["micro_batch_size"]
        status, checked = plan(*job, *offer["flags"], f"--micro-batch-size={rows}")
        assert (status, {key: checked[key] for key in offer}) == (0, offer)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(search, "_MOST_EFFORT", 0)  # for a quick no
            assert plan(*job, *offer["flags"], f"--micro-batch-size={rows + 1}")[0] == 1


def test_two_options_that_fit_only_together_are_found(plan, one_offer):
    job = LLAMA_8B, 8, 40, 32000
    status, answer = plan(*job)
    assert (status, answer["strategy"]) == (0, "FSDP2SafeStrategy(activation_checkpointing=True, fused_loss=True)")
    assert (answer["alternatives"], answer["cut_short"]) == ([], False)
    assert_offers_hold(plan, job, answer)


@pytest.mark.slow
@pytest.mark.parametrize("job", [(LLAMA_8B, 8, 80, 32000), (models.config("gpt2"), 2, 8, 64)], ids=["8B", "tiny"])
def test_each_offer_is_what_a_check_of_it_says(plan, job):
    _, answer = plan(*job)
    assert len(answer["layouts"]) > 1
    assert_offers_hold(plan, job, answer)


def train_with(lines, case):
    for line in lines:
        strategy = eval(line, {"FSDP2SafeStrategy": FSDP2SafeStrategy})
        trainer = ranks.trainer(strategy=strategy, max_steps=1)
        trainer.fit(Training(case), torch.utils.data.DataLoader(torch.randint(case.config.vocab_size, (4, 16))))
    return trainer.global_step


@pytest.mark.slow
def test_the_printed_lines_train_the_model(plan):
    case = Case("deep toy Llama", 1, 16)
    status, text = plan(case.config, 2, 4, 4096, "--enable-grad-ckpt", as_json=False)
    lines = re.findall(r"^  (FSDP2SafeStrategy.*)$", text, re.MULTILINE)
    assert (status, len(lines), "Ranked by" in text) == (0, text.count("largest micro-batch"), True)
    assert any("sequence_parallel=True" in line for line in lines)
    assert ranks.run(2, train_with, lines, case) == [1, 1]


@pytest.mark.slow
def test_given_flags_are_held(plan, one_offer):
    unpadded = ["--padding-free"] * can_defer_masks()  # from transformers 4.53 on
    status, answer = plan(ONE_LAYER, 4, 24, 4096, "--sequence-parallel", "--cp-size=2", *unpadded)
    assert status == 0
    assert answer["flags"] == [
        *["--tp-size", "2", "--cp-size", "2"],
        "--sequence-parallel",
        "--fused-loss",
        *unpadded,
    ]


@pytest.mark.slow
def test_qlora_fits_llama_70b_on_two_gpus_of_48_gb(plan, one_offer):
    pytest.importorskip("bitsandbytes")
    job = LLAMA_70B, 2, 45, 2048  # 48 GB are 45 GiB
    status, answer = plan(*job, "--lora-rank=16", "--load-in-4bit")
    assert (status, answer["strategy"]) == (0, "FSDP2SafeStrategy(activation_checkpointing=True, fused_loss=True)")
    embeddings = 2 * 128256 * 8192
    adapters = 80 * 16 * (4 * 8192 + 2 * (8192 + 1024) + 3 * (8192 + 28672))
    packed = (70_553_706_496 - embeddings) * (1 / 2 + 1 / 64)  # a code for each weight, a scale for each 64
    assert answer["breakdown"]["weights"] * 2**30 == pytest.approx((packed + 2 * embeddings + 4 * adapters) / 2, 0.01)
    assert_offers_hold(plan, job, answer)


def test_a_model_that_was_stored_in_4_bits_is_planned_so(plan):
    pytest.importorskip("bitsandbytes")
    config = models.config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    status, answer = plan(config, 2, 80, 16, "--micro-batch-size=1")
    assert (status, answer["flags"]) == (0, ["--lora-rank", "16", "--load-in-4bit"])


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are not stacked")
@pytest.mark.parametrize("flags", [[], ["--ep-size=8"]], ids=str)
def test_a_rank_of_64_holds_a_64th_of_mixtral(plan, flags):
    status, answer = plan(AutoConfig.for_model("mixtral"), 64, 80, 4096, "--micro-batch-size=1", *flags)
    assert status == 0
    assert answer["breakdown"]["weights"] * 2**30 == pytest.approx(4 * 46_702_792_704 / 64, rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are not stacked")
def test_experts_are_shared_out_within_a_node(plan, one_offer):
    job = AutoConfig.for_model("mixtral"), 64, 80, 4096, "--devices-per-node=4"
    _, answer = plan(*job)
    assert answer["strategy"] == "FSDP2SafeStrategy(expert_parallel_size=4, fused_loss=True)"
    assert_offers_hold(plan, job, answer)


@pytest.mark.slow
def test_a_missing_library_is_named_and_not_taken_for_a_no(plan, one_offer, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in plan(ONE_LAYER, 1, 80, 128, "--lora-rank=8")[1]
    assert "LoRA: unknown. LoRA needs PEFT" in plan(ONE_LAYER, 1, 2, 128, as_json=False)[1]


@pytest.mark.slow
def test_a_size_of_one_is_held_too(plan):
    _, answer = plan(ONE_LAYER, 4, 80, 32000, "--tp-size=1", "--enable-grad-ckpt")
    assert [offer["flags"][:2] for offer in answer["layouts"][1:]] == [["--cp-size", "2"], ["--cp-size", "4"]]
    assert all("--enable-grad-ckpt" in offer["flags"] for offer in answer["layouts"])


@pytest.mark.slow
def test_a_model_whose_loss_cannot_be_fused_is_offered_layouts_without(plan, one_offer, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "loss_function", staticmethod(lambda logits, **_: logits.square().mean()))
    status, answer = plan(ONE_LAYER, 1, 40, 4096)
    assert (status, answer["strategy"]) == (0, "FSDP2SafeStrategy()")
    assert plan(ONE_LAYER, 1, 40, 4096, "--fused-loss")[0] == 2


@pytest.mark.slow
def test_passing_layouts_over_loses_none_that_fits():
    job = PlannedJob(Options(precision="bf16-mixed", fused_loss=True), 4, 0, rows=1, length=65536)
    config = llama(2048, 8192, 8, 16, 4, vocab_size=32000)
    with predictor(build_model(config)) as predict:
        everything = [
            predict(job.under(tensor_parallel_size=tensor, context_parallel_size=context, **options))
            for (tensor, context), checkpointing in product([(1, 1), (2, 1), (1, 2), (4, 1), (1, 4)], [False, True])
            for options in [
                {"sequence_parallel": tensor > 1, "activation_checkpointing": checkpointing, "fused_loss": True}
            ]
        ]
        for tight in everything:  # each is just within the memory of some GPU
            others = [p for p in everything if p.job.options != tight.job.options]
            assert max(search._peak_from(other, tight.job) for other in others) <= tight.peak
        predict.known.clear()
        predict.effort, memory = 0, sorted(p.needed for p in everything)[3]
        best = min((p.job for p in everything if p.needed <= memory), key=cost).options
        offers = search.Search(predict, {}).offers(replace(job, gpu_bytes=memory), chooses_rows=False)
        assert next(offers).prediction.job.options == best


@pytest.mark.slow
def test_where_nothing_fits_it_says_what_would(plan, one_offer):
    job = llama(4096, 14336, 32, 32, 8, vocab_size=32000), 1, 9, 64000
    status, answer = plan(*job)
    assert (status, answer["fits"], answer["layouts"], answer["largest_micro_batch_size"]) == (1, False, [], 0)
    assert answer["gpu_needed_gib"] > 9
    assert {"--offload-activations", "--cpu-offload"} <= set(answer["flags"])  # the nearest miss
    devices, lora, qlora = answer["alternatives"]
    assert qlora["flags"] == ["--lora-rank", "16", "--load-in-4bit"]
    assert (devices["fits"], lora) == (True, {"flags": ["--lora-rank", "16"], "fits": False})
    status, answer = plan(*job, *devices["flags"])
    assert (status, "--cpu-offload" in answer["flags"]) == (0, False)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (ONE_LAYER, ["--tp-size=4"], "does not divide the number of ranks, 6"),
        (ONE_LAYER, ["--tp-size=3"], "does not divide LlamaForCausalLM's"),
        (ONE_LAYER, ["--ep-size=2"], "LlamaForCausalLM has none"),
        (ONE_LAYER, ["--lora-rank=0"], "from 1 up to 4,096"),
        (models.config("gpt2"), [], "beyond an embedding table of 64"),
    ],
)
def test_a_job_that_can_run_in_no_layout_is_bad_input(plan, config, flags, cause):
    status, errors = plan(config, 6, 80, 128, *flags)
    assert (status, errors.count("\n"), cause in errors) == (2, 1, True)


def test_a_search_that_runs_out_of_time_says_so(plan, monkeypatch):
    monkeypatch.setattr(search, "_MOST_EFFORT", 0)
    assert "largest micro-batch at least 1 " in plan(ONE_LAYER, 8, 80, 128, as_json=False)[1]
    status, text = plan(ONE_LAYER, 8, 16, 65536, as_json=False)
    assert (status, "No layout that was tried fits" in text, "ran out of time" in text) == (1, True, True)
