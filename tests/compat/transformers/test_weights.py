import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, T5Config, T5Model

from lightning_safety.compat.transformers import weights as hf
from tests.support import models


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_keys_and_shapes_go_to_the_files_and_back_as_in_transformers(tmp_path, family):
    model = models.model(family)
    model.save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(hf.as_stored(model, model.state_dict()), stored, rtol=0, atol=0)
    files = {key: (value.to("meta"), lambda region=(), value=value: value[region]) for key, value in stored.items()}
    sources = hf.sources_by_name(model, files, None)
    torch.testing.assert_close({name: read() for name, (_, read) in sources.items()}, dict(model.state_dict()))


def test_a_model_is_built_in_a_type_and_initialised_again():
    for kind in (AutoModelForCausalLM, type(models.model())):
        model = hf.from_config(kind, models.config(), torch.bfloat16, {})
        before = model.lm_head.weight.clone()
        hf.initialise_again(model)
        assert before.dtype == getattr(model.config, hf.dtype_argument()) == torch.bfloat16
        assert not model.lm_head.weight.equal(before)


def test_the_lists_that_a_model_keeps_about_its_weights():
    t5 = T5Model(T5Config(d_model=8, d_ff=8, d_kv=2, num_layers=1, num_heads=2, vocab_size=8))
    assert "wo" in hf.kept_in_float32(t5, torch.float16)
    assert hf.kept_in_float32(t5, torch.float32) == []
    assert hf.may_be_missing(t5) == []
