"""``padding_free``, and packed rows without a mask, against one plain process that has the padding and the masks."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from lightning_safety.compat.torch.kernels import varlen
from lightning_safety.compat.transformers.masks import can_defer_masks
from lightning_safety.parallel.runtime.cache import watch_calls
from tests.parallel.test_compile import record_graphs
from tests.support import lines, models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

models.model()
pytestmark = pytest.mark.skipif(not can_defer_masks(), reason="needs transformers 4.53")
FREE = {"padding_free": True}


def attend_alone(query, key, value, bounds, reach):
    """The textbook formula under a dense mask."""
    places = torch.arange(len(query), device=query.device)
    document, distance = torch.bucketize(places, bounds.to(query.device), right=True), places[:, None] - places
    back, ahead = (len(query) if limit < 0 else limit for limit in reach)
    visible = (document[:, None] == document) & (distance <= back) & (-distance <= ahead)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(0.2).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.mark.parametrize("reach", [(-1, 0), (5, 0), (300, 0), (-1, -1), (7, 7)])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 2e-2),
        pytest.param("cuda", torch.bfloat16, 2e-2, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_is_attention_within_each_document(reach, device, dtype, tolerance):
    bounds, generator = torch.tensor([0, 1, 7, 640, 700], dtype=torch.int32), torch.Generator().manual_seed(0)
    *states, gradient = (torch.randn(700, heads, 16, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4))
    ours, plain = [s.clone().requires_grad_() for s in states], [s.double().requires_grad_() for s in states]
    got, _ = varlen.varlen_attention(*ours, bounds, bounds.to(device), list(reach), 0.2)
    wanted = attend_alone(*plain, bounds, reach)
    pairs = zip(
        (got, *torch.autograd.grad(got, ours, gradient)),
        (wanted, *torch.autograd.grad(wanted, plain, gradient.double())),
        strict=True,
    )
    assert max((one - other).norm() / other.norm() for one, other in pairs) < tolerance


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.size = max(self.size, tensor.untyped_storage().nbytes() // tensor.itemsize)
        return result


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "sdpa"), ("mistral", "sdpa"), ("gemma2", "eager"), ("gpt2", "sdpa")]
)
def test_a_packed_row_makes_nothing_as_large_as_tokens_by_tokens(family, attention):
    model = models.model(family, attn_implementation=attention)
    watch_calls(model, states={}, announce=lambda _: None)
    tokens, positions = torch.randint(3, models.VOCABULARY, (1, 1024)), torch.arange(1024)[None] % 64
    with Largest() as largest:
        model(input_ids=tokens, position_ids=positions, labels=tokens).loss.backward()
    assert 1024 * models.VOCABULARY <= largest.size < 1024**2 / 4


def test_a_packed_row_has_a_second_derivative_with_the_kernel_that_has_one():
    tokens, positions = torch.randint(3, models.VOCABULARY, (1, 12)), torch.arange(12)[None] % 6

    def of_penalty(model, **batch):
        weight = model.model.layers[0].self_attn.q_proj.weight
        with sdpa_kernel(SDPBackend.MATH):
            (gradient,) = torch.autograd.grad(model(**batch).logits.square().sum(), weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weight)[0]

    watch_calls(model := models.model(), states={}, announce=lambda _: None)
    got = of_penalty(model, input_ids=tokens, position_ids=positions)
    wanted = of_penalty(models.model(), input_ids=tokens.view(2, 6))
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


def own_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def with_lora():
    torch.manual_seed(0)
    return get_peft_model(models.model(), LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))


def classify(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], labels=batch["input_ids"].sum(1) % 2).loss


def packed_and_padded():
    def pad(row, left):
        row = row | {"attention_mask": torch.ones_like(row["labels"])}
        return {name: F.pad(value, (left, 3 - left), value=-100 * (name == "labels")) for name, value in row.items()}

    return [pad(row, index % 4) for index, row in enumerate(models.rows(8, kind="packed"))]


def lone_documents(model, batch):
    if "position_ids" in batch and not hasattr(model.model.layers[0], "unshard"):
        real = batch["attention_mask"].bool()
        names = ("input_ids", "position_ids", "labels")
        rows = [{name: batch[name][index][own] for name in names} for index, own in enumerate(real)]
        batch = default_collate(models.unpacked(rows))
    return model(**batch).loss


def half_padding():
    """A rank's chunk of the 28 real tokens is as long as a padded row."""
    rows = models.rows(3, kind="full")
    return [row | {"attention_mask": (torch.arange(14) < n).long()} for row, n in zip(rows, (14, 6, 8), strict=True)]


def mix_hidden_states(model, batch):
    states = model(batch["input_ids"], batch["attention_mask"], output_hidden_states=True).hidden_states
    return (sum(states).cos() * batch["attention_mask"][..., None]).mean()


CASES = {
    "right": ({}, {}),
    "left, own loss": (RECOMPUTE, {"rows": models.rows(8, kind="left"), "step": own_loss}),
    "window": (
        CP | {"activation_checkpointing": "selective"},
        {"build": partial(models.model, "mistral"), "rows": models.rows(4, kind="left")},
    ),
    "soft cap": (
        SP,
        {"build": partial(models.model, "gemma2", attn_implementation="eager", attn_logit_softcapping=1.0)},
    ),
    "learned positions": (
        {"fused_loss": True},
        {"build": partial(models.model, "opt"), "rows": models.rows(8, kind="left")},
    ),
    "hidden states": (CP, {"rows": half_padding(), "step": mix_hidden_states, "micro_batch": 3}),
    "packed too": ({}, {"rows": packed_and_padded(), "step": lone_documents}),
}
MORE_CASES = {
    "sinks": (CP, {"build": partial(models.model, "gpt_oss", num_experts_per_tok=2)}),
    "router loss": (
        CP,
        {"build": partial(models.model, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)},
    ),
    "gpt2": ({}, {"build": partial(models.model, "gpt2"), "rows": models.rows(8, kind="left")}),
    "lora": (TP | RECOMPUTE | {"fused_loss": True}, {"build": with_lora}),
    "encoder": ({}, {"build": partial(models.model, "bert", auto=AutoModelForMaskedLM)}),
    "encoder with windows": (
        TP,
        {"build": partial(models.model, "modernbert", auto=AutoModelForMaskedLM, local_attention=6)},
    ),
    "classifier": (
        TP,
        {"build": partial(models.model, "llama", auto=AutoModelForSequenceClassification), "step": classify},
    ),
}


def train(names):
    for name in names:
        options, settings = (CASES | MORE_CASES)[name]
        print("case:", name)
        with lines.warned_of("padding_free") as kept, lines.warned_of("one graph") as broken:
            parity.assert_parity(FREE | options, **settings)
        assert not kept + broken


@pytest.mark.parametrize(
    "names", [list(CASES), pytest.param(list(MORE_CASES), marks=pytest.mark.slow)], ids=["common", "more"]
)
def test_the_update_is_that_of_the_padded_batch(names):
    ranks.run(2, train, names)


def half_precision():
    """Only half precision reaches a GPU's kernel."""
    settings = {"precision": "bf16-mixed", "tolerance": 0.1}
    parity.assert_parity(FREE | CP | RECOMPUTE, build=partial(models.model, "mistral"), **settings)
    parity.assert_parity(rows=models.rows(8, kind="packed"), **settings)


def test_half_precision_on_the_kernel():
    ranks.run(2, half_precision)


def count_graphs():
    graphs = record_graphs()
    with lines.warned_of("one graph") as broken:
        parity.assert_parity(FREE | RECOMPUTE | {"compile": True}, rows=models.rows(24, 30), micro_batch=3)
    return len(graphs), broken


@pytest.mark.slow
def test_new_batches_of_documents_stop_compiling():
    assert ranks.run(1, count_graphs) == [(2, [])]


def look_at_outputs():
    batch, plain, seen = default_collate(models.rows(3, kind="left")), models.model("gpt2"), []
    real, wanted = batch["attention_mask"].bool(), plain(**batch, output_hidden_states=True)

    class Looking(parity.Task):
        def validation_step(self, batch):
            output = self.model(**batch, output_hidden_states=True)
            for got, expected in zip(
                (output.logits, *output.hidden_states), (wanted.logits, *wanted.hidden_states), strict=True
            ):
                torch.testing.assert_close(got.cpu(), expected * real[..., None], atol=1e-4, rtol=1e-4)
            # The head, called by itself after a batch that has its padding elsewhere.
            masks = batch["attention_mask"], batch["attention_mask"].flip(1)
            hidden, _ = (self.model.transformer(batch["input_ids"], attention_mask=mask)[0] for mask in masks)
            torch.testing.assert_close(self.model.lm_head(hidden), output.logits)
            prompts = {name: batch[name] for name in ("input_ids", "attention_mask")}
            assert self.model.generate(**prompts, max_new_tokens=3).tolist() == generated

    generated = plain.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=3).tolist()
    module = Looking(models.model("gpt2"))
    module.model.transformer.h[1].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    with lines.warned_of("one row of the real tokens") as said:
        parity.trainer(FREE | {"verify": False}).validate(module, parity.loader([batch]), verbose=False)
    assert (seen[0], len(said)) == ((1, real.sum()), 1)


def use_the_padding():
    rows = [
        row | {"labels": row["input_ids"].masked_fill(row["attention_mask"] == 0, -100)}
        for row in models.rows(kind="left")
    ]
    with lines.warned_of("labels are predicted from the padding") as said:
        parity.assert_parity(FREE, rows=rows)
    assert len(said) == 1
    with pytest.raises(ValueError, match="The loss uses the model's outputs at the padding"):
        parity.assert_parity(FREE, rows=rows, step=own_loss)
    with pytest.raises(ValueError, match="The loss uses the model's outputs at the padding"):  # in batch 3 alone
        parity.assert_parity(FREE, rows=models.rows(kind="left") + rows[:2], step=own_loss)


def divide_by_the_padding():
    def step(model, batch):
        hidden = model(**batch, output_hidden_states=True).hidden_states[-1]
        return ((hidden / hidden.norm(dim=-1, keepdim=True))[..., 0] * batch["attention_mask"]).mean()

    with pytest.raises(ValueError, match="do not divide by them"):
        parity.assert_parity(FREE | {"verify": False}, step=step)


def mix_tokens_otherwise():
    def smoothed():
        model = models.model()
        model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: (args[0] + args[0].mean(1, keepdim=True),))
        return model

    unchunked = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2, "intermediate_size_mlp": 48}
    for build, cause in [
        (partial(models.model, "mamba"), "MambaMixer carries state"),
        (partial(models.model, "doge"), "DogeAttention does not leave the mask"),
        (partial(models.model, "llama4_text", **unchunked), "Llama4TextAttention counts tokens"),
        (
            partial(models.model, "falcon"),
            r"Falcon\w+ (makes a mask for them that is no plain|does not leave the mask)",
        ),
        (smoothed, "is not exact with padding_free=True"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.* without padding_free"):
            parity.assert_parity(FREE, build=build)


@pytest.mark.parametrize("case", [look_at_outputs, use_the_padding, divide_by_the_padding, mix_tokens_otherwise])
def test_what_the_caller_sees_and_what_is_refused(case):
    ranks.run(1, case)
