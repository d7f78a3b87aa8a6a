"""The longest rows: block inputs on the host, the MLP in tiles, and a split sequence that is never whole."""

import inspect
import os
import weakref
from functools import partial, wraps
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.module import make_plan
from lightning_safety.parallel.transforms.long_context import offload, tiles
from tests.parallel.test_compile import COMPILE, record_graphs
from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

OFFLOAD = {"activation_checkpointing": "offload"}
FUSED = {"fused_loss": True}
UNPADDED = {"padding_free": True} if find_spec("transformers.masking_utils") else {}  # from transformers 4.53 on


def with_lora(**settings):
    model = models.model()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", **settings))


def check(*cases):
    offload.PAGE_BYTES = 1024
    for options, kind, build in cases:
        print(options, kind, build)
        rows = models.rows(4 * parity.data_ranks(options)[1], 21, kind)
        parity.assert_parity(OFFLOAD | {"verify": False} | options, build=build, rows=rows)


def test_offloading_makes_the_update_of_one_process():
    ranks.run(2, check, (SP | FUSED, "packed", with_lora), (CP | FUSED | UNPADDED, "left", models.model))


@pytest.mark.slow
def test_offloading_in_other_layouts_and_families():
    families = [partial(models.model, name) for name in ("gpt2", "gemma2", "mixtral", "phi3", "granite")]
    cases = [(SP | FUSED | {"verify": True}, "right", build) for build in families]
    ranks.run(2, check, *cases, (UNPADDED, "right", with_lora), (TP, "packed", models.model))
    ranks.run(4, check, *((layout | FUSED, "packed", models.model) for layout in (TP | CP, SP | CP, CP)))


def check_compiled():
    graphs = record_graphs()
    check((COMPILE | SP | FUSED, "packed", models.model))
    return len(graphs), inputs_alive(COMPILE | OFFLOAD)


@pytest.mark.slow
def test_compiled_blocks_share_one_graph_and_let_go_of_their_inputs():
    assert ranks.run(2, check_compiled) == [(1, 0)] * 2


def fit(options, model, step, length=64, kind="full"):
    batch = default_collate(models.rows(2, length, kind))
    parity.trainer(options | {"verify": False}).fit(parity.Task(model, step), parity.loader([batch]))


def inputs_alive(options):
    """How many of the blocks' inputs are still there when forward ends."""
    model, inputs, alive = models.model(num_hidden_layers=3), [], []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))

    def step(model, batch):
        loss = parity.model_loss(model, batch)
        alive.append(sum(storage() is not None for storage in inputs))
        return loss

    fit(options, model, step)
    return alive[0]


class Largest(TorchDispatchMode):
    """The most tokens in any tensor of a given width that an operator made."""

    def __init__(self, width):
        super().__init__()
        self.width, self.tokens = width, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        for made in tree_leaves(output) if not operator.is_view else ():
            if type(made) is torch.Tensor and made.shape[-1:] == (self.width,) and not made.is_meta:
                self.tokens = max(self.tokens, made.numel() // self.width)
        return output


def most_tokens(options, width, build=models.model, kind="full"):
    """In forward and backward of 2 rows of 400 tokens. The weights have fewer than 100 rows."""
    largest = Largest(width)

    def step(model, batch):
        largest.__enter__()
        return parity.model_loss(model, batch)

    class Task(parity.Task):
        def on_after_backward(self):
            largest.__exit__(None, None, None)

    batch = default_collate(models.rows(2, 400, kind))
    parity.trainer(options | {"verify": False}).fit(Task(build(), step), parity.loader([batch]))
    return largest.tokens


def check_savings():
    assert (inputs_alive(RECOMPUTE), inputs_alive(OFFLOAD)) == (3, 0)
    assert (most_tokens(RECOMPUTE, 48), most_tokens(OFFLOAD, 48)) == (800, 100)


def test_block_inputs_leave_the_device_and_the_mlp_sees_an_eighth_of_the_tokens():
    ranks.run(1, check_savings)


def check_never_whole():
    assert most_tokens(CP, 32) == 800  # the head needs them all
    assert most_tokens(CP | FUSED, 32) == 400
    assert most_tokens(CP | FUSED, 32, with_lora, "packed") == 400
    if UNPADDED:
        assert most_tokens(CP | FUSED | UNPADDED, 32, partial(models.model, "gemma"), "right") < 400


def test_with_the_fused_loss_no_rank_has_the_hidden_states_of_the_whole_sequence():
    ranks.run(2, check_never_whole)


def check_readers():
    seen = []

    def hooked_on_one_rank():
        model = models.model()
        if os.environ["RANK"] == "0":
            for module in (model.model.embed_tokens, model.model.norm):
                module.register_forward_hook(lambda *call: seen.append(call[2].square().shape))
        return model

    def with_hidden_states(model, batch):
        output = model(**batch, output_hidden_states=True)
        last = model.model(batch["input_ids"]).last_hidden_state
        assert {type(hidden) for hidden in (last, *output.hidden_states)} == {torch.Tensor}
        return output.loss + sum(hidden.square().mean() for hidden in (last, *output.hidden_states))

    options, rows = CP | FUSED | {"verify": False}, models.rows(4, 13, "full")
    parity.assert_parity(options, rows=rows, step=with_hidden_states)
    parity.assert_parity(options, rows=rows, build=hooked_on_one_rank)
    return set(seen)


def test_hooks_and_callers_still_get_whole_tensors():
    first, second = ranks.run(2, check_readers)
    assert ((2, 13, 32) in first, second) == (True, set())


def patch(module, change):
    """As a careful user does it, so that the new forward bears the name and the module of the old."""
    inner = module.forward
    module.forward = wraps(inner)(lambda hidden: change(inner(hidden)))


def centred(hidden):
    return hidden - hidden.mean(1, keepdim=True)


class Centre(torch.nn.Module):
    def forward(self, hidden):
        return centred(hidden)


def with_own_code_in_the_mlps():
    model = models.model(num_hidden_layers=2)
    first, second = (layer.mlp for layer in model.model.layers)
    first.act_fn = Centre()
    patch(second, centred)
    return model


def with_a_function_on_the_embeddings():
    model = models.model()
    patch(model.model.embed_tokens, Unchanged.apply)
    return model


class Unchanged(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.clone())
    backward = staticmethod(lambda _, gradient: gradient)


def with_a_hook_in_an_mlp():
    model = models.model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: centred(call[2]))
    return model


def loss_while_watching(model, batch):
    """The hook is gone by the time that the block is recomputed."""
    with model.model.layers[-1].mlp.up_proj.register_forward_hook(lambda *_: None):
        return parity.model_loss(model, batch)


def check_own_code():
    rows = models.rows(4, 21, "full")
    parity.assert_parity(OFFLOAD, build=with_a_hook_in_an_mlp, step=loss_while_watching, rows=rows)
    parity.assert_parity(OFFLOAD, build=with_own_code_in_the_mlps, rows=rows)
    parity.assert_parity(CP | FUSED | {"verify": False}, build=with_a_function_on_the_embeddings, rows=rows)


@pytest.mark.slow
def test_the_users_own_code_gets_neither_tiles_nor_deferred_tensors():
    ranks.run(2, check_own_code)


def tiled(model):
    return [block.tiled for stack in make_plan(model, Options(**OFFLOAD)).stacks for block in stack.blocks]


def test_an_mlp_that_may_mix_tokens_is_not_tiled():
    assert tiled(with_own_code_in_the_mlps()) == [(), ()]
    assert tiled(with_lora()) == [("mlp",), ("mlp",)]
    model = models.model(num_hidden_layers=2)
    model.model.layers[0].mlp.act_fn = torch.nn.BatchNorm1d(21)
    assert tiled(model) == [(), ("mlp",)]


@pytest.mark.skipif("alora_invocation_tokens" not in inspect.signature(LoraConfig).parameters, reason="needs peft 0.18")
def test_an_activated_lora_keeps_whole_rows():
    model = with_lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    for options in filter(None, (CP, SP, UNPADDED, OFFLOAD)):
        with pytest.raises(ValueError, match="an activated LoRA"):
            make_plan(model, Options(**options))


def weights_with_dropout(options):
    """A tile that is redone with other masks gets other gradients than one that is kept."""
    results = []
    for checkpoint in (tiles.checkpoint, lambda run, tile, **_: run(tile)):
        tiles.checkpoint, model = checkpoint, with_lora(lora_dropout=0.3)
        before = parity.whole_weights(model)
        torch.manual_seed(1)
        fit(OFFLOAD | options, model, parity.model_loss)
        results.append(parity.whole_weights(model))
    parity.assert_same_update(before, *results, tolerance=1e-4)


def test_a_tile_is_redone_with_the_dropout_of_its_forward():
    ranks.run(2, weights_with_dropout, SP)


def train_block_that_edits_its_input():
    model = models.model()
    model.model.embed_tokens.requires_grad_(False)  # or torch itself refuses
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    with pytest.raises(ValueError, match="LlamaDecoderLayer changes its input in place"):
        fit(OFFLOAD, model, parity.model_loss)


def test_a_block_that_edits_its_input_is_refused():
    ranks.run(1, train_block_that_edits_its_input)
