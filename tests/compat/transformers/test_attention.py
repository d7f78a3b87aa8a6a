import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lightning_safety.compat.transformers.attention import redirect
from tests.support import models


def test_redirected_latent_attention_hands_flash_attention_the_values_that_it_did_before(monkeypatch):
    shapes = []

    def kernel(module, query, key, value, *_, **__):
        shapes.append(value.shape)
        return value.transpose(1, 2), None

    sizes = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4, "q_lora_rank": 8, "kv_lora_rank": 8}
    attention = models.model("deepseek_v3", num_key_value_heads=4, **sizes).model.layers[0].self_attn
    attention.config._attn_implementation_internal = "flash_attention_2"
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "flash_attention_2", kernel)
    inputs = {"position_embeddings": (torch.ones(1, 3, 8), torch.zeros(1, 3, 8)), "attention_mask": None}
    attention(torch.ones(1, 3, 32), **inputs)
    redirect(attention, kernel)
    attention(torch.ones(1, 3, 32), **inputs)
    assert shapes[0] == shapes[1]
