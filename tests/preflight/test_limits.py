import json

import pytest
from transformers import AutoConfig

from lightning_safety.preflight.limits import MOST_CONFIG_BYTES, read_local_config


def read(folder, content):
    (folder / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return read_local_config(str(folder))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"n_layer": 10**9}, "n_layer is 1000000000, not a whole number of layers from 1 up to 1,024"),
        ({"text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers"),
        ({"vision_config": {"depths": [2, 10**6]}}, "vision_config.depths"),
        ({"hidden_size": 10**400}, "features"),
        ({"intermediate_size": -8}, "features"),
        ({"num_local_experts": 10**8}, "experts"),
        ({"num_hidden_layers": 1000, "n_routed_experts": 10**4}, "10,000,000 experts in all"),
        ({"num_attention_heads": 0}, "heads from 1"),
        ({"vocab_size": 10**12}, "tokens"),
        ({"max_position_embeddings": float("inf")}, "positions"),
        ({"num_labels": 10**9}, "labels"),
        ({"num_codebooks": 10**9}, "num_codebooks"),
        *(({"num_hidden_layers": value}, "layers") for value in (True, 2.5, "2" * 9999, float("nan"))),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"rope_parameters": {"rope_theta": {"__float__": "NaN"}}}, "rope_theta is NaN"),
        ({"architectures": [1]}, "class names"),
        ({"architectures": "LlamaForCausalLM"}, "class names"),
        ({"auto_map": ["AutoConfig"]}, "auto_map"),
        ('{"a":' * 100_000, "recursion"),
        ('{"hidden_size": ' + "9" * 5000 + "}", "malformed"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_absurd_or_malformed_config_is_refused_in_one_short_line(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        read(tmp_path, content)
    line = str(refusal.value).replace(str(tmp_path), "")
    assert line.isprintable()
    assert len(line) < 200


def test_a_huge_config_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MOST_CONFIG_BYTES + 1)
    with pytest.raises(ValueError, match="more than 16 MiB"):
        read_local_config(str(tmp_path))


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4", "mllama", "gemma3", "dbrx", "mamba2", "t5", "nllb-moe"])
def test_the_configs_of_large_and_of_nested_models_pass(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert read_local_config(str(tmp_path))["model_type"] == family


def test_labels_and_aliases_are_not_taken_for_sizes(tmp_path):
    settings = {"label2id": {"depth": 5000}, "attribute_map": {"hidden_size": "d_model"}, "rope_theta": 10**12}
    assert read(tmp_path, settings) == settings
