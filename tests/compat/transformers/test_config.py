import pytest

from lightning_safety.compat.transformers import config as compat
from lightning_safety.compat.transformers.models import setting
from tests.support import models


def test_a_built_model_can_be_switched_to_eager_attention():
    config = models.model(attn_implementation="sdpa").config
    assert [compat.is_config(config), compat.is_config({}), compat.attention_of(config)] == [True, False, "sdpa"]
    compat.use_eager_attention(config)
    assert compat.attention_of(config) == "eager"


def test_the_settings_of_single_layers_can_be_edited():
    assert compat.layer_overrides(models.config()) == []
    if not hasattr(models.config(), "per_layer_config"):
        pytest.skip("in this transformers all layers share their settings")
    config = models.config(per_layer_config={1: {"intermediate_size": 80}})
    (overrides,) = compat.layer_overrides(config)
    overrides["intermediate_size"] = 16
    assert (config.per_layer_config[1].intermediate_size, setting(config, "intermediate_size")) == (16, 48)
