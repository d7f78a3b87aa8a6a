import json

import pytest
import torch
from transformers import AutoConfig

from lightning_safety.preflight.source import build_model, load_config
from tests.support import models

REMOTE = """
from pathlib import Path
from transformers import LlamaConfig

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"
"""


def test_a_config_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(tmp_path):
    models.config().save_pretrained(tmp_path)
    clean, file = AutoConfig.from_pretrained(tmp_path), tmp_path / "config.json"
    file.write_text(file.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert load_config(str(tmp_path)).to_dict() == clean.to_dict()


def test_an_infinite_setting_reads_as_transformers_reads_it(tmp_path):
    AutoConfig.for_model("mamba2").save_pretrained(tmp_path)
    assert load_config(str(tmp_path)).to_dict() == AutoConfig.from_pretrained(tmp_path).to_dict()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        (b"", "malformed"),
        (b'{"model_type": "llama",', "malformed"),
        (b"\xff\xfe\x00", "malformed"),
        (b"[1, 2]", "malformed"),
        (b"null", "malformed"),
        (b"{}", "no model_type"),
        (b'{"model_type": "no-such-family"}', "no-such-family"),
        (b'{"model_type": ["llama"]}', "model_type"),
        (b'{"model_type": "llama", "hidden_size": "wide"}', "malformed"),
        (b'{"model_type": "llama", "num_hidden_layers": -1}', "num_hidden_layers"),
        (b'{"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 5}', "do not divide 32 heads"),
    ],
)
def test_a_bad_folder_is_refused_in_one_line(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as refusal:
        load_config(str(tmp_path))
    assert "\n" not in str(refusal.value)


def test_a_path_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent is no folder"):
        load_config(str(tmp_path / "absent"))


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE.format(mark=str(mark)))
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}))
    with pytest.raises(ValueError, match="--trust-remote-code"):
        load_config(str(folder))
    assert not mark.exists()
    assert type(load_config(str(folder), trust_remote_code=True)).__name__ == "OwnConfig"


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, "LlamaForCausalLM"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ("bart", {}, "BartForConditionalGeneration"),
    ],
)
def test_a_config_is_built_as_the_kind_of_model_that_it_describes(family, settings, expected):
    model = build_model(models.config(family, **settings))
    assert (type(model).__name__, model.device) == (expected, torch.device("meta"))
