"""``fused_loss`` makes the update of one plain process that holds the whole logits, or is refused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.profiler import profile
from torch.utils.data import default_collate
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

FUSED = {"fused_loss": True}


def without_logits(model, batch, **arguments):
    output = model(**batch, **arguments)
    assert (output.logits is None) == ("logits" not in output) == is_sharded(model)
    return output.loss


def is_sharded(model):
    return any(type(module).__name__.startswith("FSDP") for module in model.modules())


def check(options, build=models.model, kind="right", step=without_logits, **settings):
    count = 4 * parity.data_ranks(options)[1] * settings.get("accumulate_grad_batches", 1)
    parity.assert_parity(FUSED | options, build=build, rows=models.rows(count, 13, kind), step=step, **settings)


def with_lora(**settings):
    model = models.model()
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **settings))


HEADS = {
    "tied": partial(models.model, tie_word_embeddings=True, vocab_size=101),
    "with a bias": partial(models.model, "phi"),
    "soft-capped": partial(models.model, "gemma2", final_logit_softcapping=0.7, attn_implementation="eager"),
    "multiplied": partial(models.model, "cohere", logit_scale=0.4),
    "divided": partial(models.model, "granite", logits_scaling=3.0),
    "with a router's loss": partial(models.model, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
    "frozen": partial(with_lora, target_modules=["q_proj"]),
    "trained beside LoRA": partial(with_lora, target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


def check_heads():
    for name, build in HEADS.items():
        print(name)
        check(CP, build)


@pytest.mark.slow
def test_every_kind_of_head():
    ranks.run(2, check_heads)


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        (2, {}, {"accumulate_grad_batches": 2, "kind": "left"}),
        (2, TP, {"precision": "bf16-mixed", "tolerance": 0.1}),
        (4, SP | CP | RECOMPUTE, {"kind": "packed", "step": parity.model_loss}),
    ],
    ids=["weighted by token", "bf16", "everything"],
)
def test_layouts(size, options, settings):
    ranks.run(size, check, options, **settings)


def check_few_labels(options):
    rows = models.rows(8)
    for row in rows:
        row["labels"] = torch.full_like(row["labels"], -100)
    rows[0]["labels"][1], rows[5]["labels"][2] = 7, 9
    parity.assert_parity(FUSED | options, rows=rows, micro_batch=4 // parity.data_ranks(options)[1])


@pytest.mark.parametrize("options", [{}, CP], ids=["dp", "cp"])
def test_a_rank_without_labels(options):
    ranks.run(2, check_few_labels, options)


def check_other_objectives():
    sizes = {"d_model": 32, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    check({}, partial(models.model, "bert", auto=AutoModelForMaskedLM))
    check({}, partial(models.model, "t5", auto=AutoModelForSeq2SeqLM, **sizes), step=parity.model_loss)


def test_masked_and_encoder_decoder_models_are_weighted_by_their_own_counts():
    ranks.run(2, check_other_objectives)


def check_calls():
    def own_loss(model, batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    def as_tuple(model, batch):
        loss, logits, *_ = model(**batch, return_dict=False)
        assert (logits is None) == is_sharded(model)
        return loss

    def shifted(model, batch):
        return without_logits(model, batch, shift_labels=batch["input_ids"].flip(1))

    for step in (own_loss, as_tuple, shifted, partial(without_logits, num_items_in_batch=5)):
        check({}, step=step)


def test_every_way_to_call_the_model():
    ranks.run(1, check_calls)


def rows_of_logits(options):
    """The rows of each product that ends in the vocabulary, and the number of labels."""
    batch, seen = default_collate(models.rows(4, 40)), []

    def step(model, batch):
        with profile(record_shapes=True) as recording:
            loss = parity.model_loss(model, batch)
        products = (event.input_shapes for event in recording.events() if event.name == "aten::linear")
        seen.extend(hidden[:-1] for hidden, weight, _ in products if weight[0] == models.VOCABULARY)
        return loss

    parity.trainer(FUSED | options).fit(parity.Task(models.model(), step), parity.loader([batch]))
    return [rows for (rows,) in seen], int((batch["labels"][:, 1:] != -100).sum())


@pytest.mark.parametrize("options", [TP, CP], ids=["tp", "cp"])
def test_peers_share_the_labelled_tokens_and_take_them_in_chunks(options):
    (first, labels), (second, _) = ranks.run(2, rows_of_logits, options)
    in_first_half = sum(int((row["labels"][1:21] != -100).sum()) for row in models.rows(4, 40))
    share = in_first_half if options == CP else labels - labels // 2
    assert (sum(first), sum(second)) == (share, labels - share)
    assert max(first) < sum(first) / 4


def masks_in_attention():
    def is_masked(kind, change=lambda batch: None, **arguments):
        rows, seen = models.rows(4, 13, kind), []
        for row in rows:
            change(row)

        def task(model, *others):
            attention = model.model.layers[0].self_attn
            attention.register_forward_pre_hook(lambda *call: seen.append(call[2]["attention_mask"]), with_kwargs=True)
            return parity.Task(model, *others)

        parity.assert_parity(FUSED, rows=rows, task=task, step=partial(without_logits, **arguments))
        return seen[-1] is not None

    return {
        "right": is_masked("right"),
        "left": is_masked("left"),
        "labelled padding": is_masked("right", lambda row: row["labels"].clamp_(min=2)),
        "hidden states": is_masked("right", output_hidden_states=True),
    }


def test_padding_is_masked_only_where_it_could_show():
    assert ranks.run(1, masks_in_attention) == [
        {"right": False, "left": True, "labelled padding": True, "hidden states": True}
    ]


def with_loss(function):
    model = models.model()
    model.loss_function = lambda logits, labels, **_: function(logits.flatten(0, 1), labels.flatten())
    return model


def with_two_layer_head():
    model = models.model()
    model.lm_head = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, models.VOCABULARY))
    return model


def with_loss_beside_the_head():
    model = models.model()
    model.lm_head.forward = lambda hidden: hidden @ model.lm_head.weight.T
    return model


REFUSED = {
    "has no head over a vocabulary": partial(models.model, auto=AutoModelForSequenceClassification),
    "holds no Hugging Face model": partial(nn.Linear, 2, 2),
    "passes label_smoothing": partial(with_loss, partial(F.cross_entropy, label_smoothing=0.1)),
    "passes weight": partial(with_loss, partial(F.cross_entropy, weight=torch.ones(models.VOCABULARY))),
    "does not take the mean or sum": partial(with_loss, partial(F.cross_entropy, reduction="none")),
    "uses logits.logsumexp": partial(with_loss, lambda z, y: F.cross_entropy(z, y) + z.logsumexp(1).mean()),
    "picks among the vocabulary": partial(with_loss, lambda z, y: F.cross_entropy(z[..., :50], y)),
    "adds to its logits": partial(with_loss, lambda z, y: F.cross_entropy(z + 1, y)),
    "a LoRA adapter": partial(with_lora, target_modules=["lm_head"]),
    "more than one linear layer": with_two_layer_head,
    "does not take a cross-entropy of": with_loss_beside_the_head,
}


def refuse_all(options):
    for problem, build in REFUSED.items():
        if options and problem in ("has no head over a vocabulary", "holds no Hugging Face model"):
            continue
        module = parity.Task(build(), lambda *_: pytest.fail("a step began"))
        with pytest.raises(ValueError, match=f"fused_loss=True cannot reproduce .*{problem}.* without fused_loss"):
            parity.trainer(FUSED | options).fit(module, parity.loader([default_collate(models.rows())]))


@pytest.mark.parametrize("options", [{}, CP], ids=["dp", "cp"])
def test_what_cannot_be_reproduced_is_refused_on_every_rank_before_the_first_step(options):
    ranks.run(2, refuse_all, options)


def train_with_label(label):
    batch = default_collate(models.rows(kind="full"))
    batch["labels"][1, 3] = label
    parity.trainer(FUSED | CP).fit(parity.Task(models.model()), parity.loader([batch]))


@pytest.mark.parametrize("label", [-1, models.VOCABULARY])
def test_a_label_outside_the_vocabulary_is_named_on_every_rank(label):
    for outcome in ranks.launch(2, train_with_label, label):
        assert outcome.error == f"IndexError: Target {label} is out of bounds: LlamaForCausalLM has 96 logits."


def read_logits():
    def fit(read, **hooks):
        task = type("Reading", (parity.Task,), hooks)
        with pytest.raises((AttributeError, TypeError, LookupError, ValueError)) as raised:
            parity.assert_parity(FUSED, task=task, step=lambda model, batch: read(model(**batch)))
        return "fused_loss=True never builds the logits" in str(raised.value)

    assert fit(lambda output: output.logits.sum())
    assert fit(lambda output: output.logits / 2)
    assert fit(lambda output: F.log_softmax(output.logits, -1))
    assert fit(lambda output: output["logits"])
    assert fit(
        lambda output: {"loss": output.loss, "logits": output.logits},
        on_train_batch_end=lambda self, outputs, *_: outputs["logits"][0],
    )
    assert not fit(lambda output: output.hidden_states[-1])


def test_a_step_that_reads_the_logits_is_told_which_option_took_them():
    ranks.run(1, read_logits)
