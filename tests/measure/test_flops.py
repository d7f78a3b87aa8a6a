import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from lightning_safety.measure.flops import flop_model
from lightning_safety.measure.tokens import Rows
from tests.support import models

WIDE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "attn_implementation": "eager"}


def model_for(family, **changes):
    model = models.model(family, **(WIDE | changes))
    if hasattr(model, "set_experts_implementation") and family in ("mixtral", "qwen2_moe"):
        model.set_experts_implementation("eager")  # torch's counter does not know the grouped product
    return model


def counted_by_torch(model, ids):
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids).logits.sum().backward()
    return counter.get_total_flops()


def ours(model, ids):
    return float(flop_model(model).of(Rows(torch.ones_like(ids, dtype=torch.bool))))


def lora(model):
    return get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj", "down_proj"]))


def train_only(*prefixes):
    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(prefixes))
        return model

    return freeze


CASES = {
    "dense": lambda: model_for("llama"),
    "tied": lambda: model_for("llama", tie_word_embeddings=True),
    "gpt2": lambda: models.model("gpt2", n_embd=128, attn_implementation="eager"),
    "experts": lambda: model_for("mixtral", num_local_experts=8),
    "shared experts": lambda: model_for("qwen2_moe", num_experts_per_tok=2, shared_expert_intermediate_size=256),
    "lora": lambda: lora(model_for("llama", num_hidden_layers=4)),
    "last layer": lambda: train_only("model.layers.1", "lm_head")(model_for("llama")),
    "head": lambda: train_only("lm_head")(model_for("llama")),
    "encoder": lambda: model_for("bert", auto=AutoModelForMaskedLM),
}


@pytest.mark.parametrize("name", CASES)
def test_flops_agree_with_torchs_counter(name):
    model, ids = CASES[name](), torch.randint(3, models.VOCABULARY, (2, 32))
    assert ours(model, ids) == pytest.approx(counted_by_torch(model, ids), rel=0.05)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_attention_counts_exactly_the_pairs_that_the_model_attends_to(family):
    """torch counts the whole square, masked pairs too. Without those, long rows agree to the last digits."""
    model, ids = models.model(family, attn_implementation="eager"), torch.randint(3, models.VOCABULARY, (1, 60))
    masked = sum(int((layer[0, 0] == 0).sum()) for layer in model(ids, output_attentions=True).attentions)
    per_pair = 3 * 2 * 2 * 4 * 8  # passes, products, multiply and add, heads, their size
    assert ours(model, ids) == pytest.approx(counted_by_torch(model, ids) - masked * per_pair, rel=1e-3)


def test_padded_and_packed_rows_cost_what_their_documents_cost_alone():
    model = models.model()
    alone = sum(ours(model, torch.zeros(1, length)) for length in (3, 5))
    padded = Rows(torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]).bool())
    packed = Rows(torch.ones(1, 8).bool(), positions=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]))
    assert [float(flop_model(model).of(rows)) for rows in (padded, packed)] == [alone, alone]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torch.nn.Linear(2, 2), "no Hugging Face model"),
        (lambda: torch.nn.ModuleList([models.model(), models.model()]), "holds 2 Hugging Face models"),
        (lambda: models.model("t5", auto=AutoModelForSeq2SeqLM, d_ff=8), "does not run one stack"),
    ],
)
def test_flops_that_would_be_a_guess_are_refused(build, reason):
    with pytest.raises(LookupError, match=reason):
        flop_model(build())
