"""``lightning-safety check``, as a user calls it."""

import json

import pytest
import transformers
from transformers import AutoConfig

from lightning_safety.cli import main
from tests.support import ranks

WIDE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
CONFIGURATION = """
from transformers import LlamaConfig

open({mark!r}, "w").close()


class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODELING = """
from transformers import LlamaForCausalLM

from .configuration import OwnConfig


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
"""


def check(*arguments):
    (outcome,) = ranks.launch(1, main, ["check", *map(str, arguments)])
    return outcome.value, outcome.output


def saved(folder, family="llama", **settings):
    AutoConfig.for_model(family, num_hidden_layers=2, **settings).save_pretrained(folder)
    return folder


def test_a_wide_model_is_proved_from_its_config_on_a_few_ranks(tmp_path):
    folder = saved(tmp_path, **WIDE, quantization_config={"quant_method": "fp8"})
    status, output = check(folder, "--tp-size=8", "--cp-size=8", "--sequence-parallel")
    assert status == 0
    assert "load them dequantized" in output
    assert "sequence split in 64" in output
    assert "verified: LlamaForCausalLM is exact" in output


@pytest.mark.parametrize(
    "layout", [[], ["--tp-size=3", "--enable-grad-ckpt", "--cpu-offload", "--fused-loss", "--lora-rank=4"]], ids=str
)
def test_other_layouts_are_proved(tmp_path, layout):
    status, output = check(saved(tmp_path, "gpt2"), *layout)
    assert (status, "verified" in output) == (0, True)


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are not stacked")
def test_qlora_on_shared_out_experts_is_proved_on_a_few_ranks(tmp_path):
    pytest.importorskip("bitsandbytes")
    status, output = check(saved(tmp_path, "mixtral"), "--ep-size=8", "--cp-size=2", "--load-in-4bit")
    assert status == 0
    assert "is exact with context_parallel_size=2, expert_parallel_size=2" in output


@pytest.mark.parametrize(
    ("family", "settings", "layout", "cause"),
    [("llama", WIDE, "--tp-size=16", "8 key/value heads"), ("mamba", {}, "--cp-size=2", "state-space")],
)
def test_a_refusal_is_one_line_with_status_1(tmp_path, family, settings, layout, cause):
    status, output = check(saved(tmp_path, family, **settings), layout)
    assert (status, len(output.splitlines()), cause in output) == (1, 1, True)


@pytest.mark.parametrize("content", [None, "{", '{"model_type": "lama"}', '{"model_type": "llama", "hidden_size": 0}'])
def test_unreadable_input_is_one_line_with_status_2(tmp_path, content):
    if content:
        (tmp_path / "config.json").write_text(content)
    status, output = check(tmp_path, "--tp-size=2")
    assert (status, len(output.splitlines())) == (2, 1)


def test_remote_code_runs_only_when_asked_to_and_is_then_what_is_judged(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = saved(tmp_path / "model"), tmp_path / "ran"
    classes = {"AutoConfig": "configuration.OwnConfig", "AutoModelForCausalLM": "modeling.OwnModel"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "configuration.py").write_text(CONFIGURATION.format(mark=str(mark)))
    (folder / "modeling.py").write_text(MODELING)

    assert (check(folder, "--cp-size=2")[0], mark.exists()) == (2, False)
    status, output = check(folder, "--cp-size=2", "--trust-remote-code")
    assert (status, mark.exists()) == (1, True)
    assert "the output of model.layers.1.mlp is the first to differ" in output
