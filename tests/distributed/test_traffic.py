"""What a step sends and walks, by count. Each run is also compared with one plain process."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from lightning import Callback
from transformers import JambaConfig, JambaForCausalLM

from lightning_safety import safety_callbacks
from lightning_safety.compat.intercept import intercepted
from lightning_safety.compat.torch import distributed as raw
from lightning_safety.distributed.collectives import all_to_all_together
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.distributed.mesh import Group
from tests.support import models, parity, ranks
from tests.support.layouts import CP, TP

LAYERS = 2


class Calls(Callback):
    """Counts the calls of the third step, which has none of the checks that a run starts with."""

    def __init__(self):
        self.counts, self._undo = Counter(), ExitStack()

    def on_train_batch_start(self, trainer, module, batch, index):
        self._undo.close()
        if index == 2:
            self._count(HostGroup, "_begin", lambda *_: "host messages")
            self._count(dist, "broadcast", lambda *_, **__: "broadcasts")
            self._count(dist, "all_reduce", lambda *_, **__: "all-reduces")
            self._count(raw, "all_to_all", lambda *_: "all-to-alls")
            self._count(raw, "all_reduce", lambda tensor, _: "of weights" if tensor.ndim == 1 else "of activations")
            self._count(module, "named_modules", lambda *_, **__: "walks")

    def _count(self, owner, name, kind):
        def counting(method, *args, **kwargs):
            self.counts[kind(*args, **kwargs)] += 1
            return method(*args, **kwargs)

        self._undo.enter_context(intercepted(owner, name, counting))


def count(options, callbacks=safety_callbacks, **case):
    calls, rows = Calls(), models.rows(8 * parity.data_ranks(options)[1] * case.get("accumulate_grad_batches", 1))
    parity.assert_parity(options | {"verify": False}, rows=rows, callbacks=[calls, *callbacks()], **case)
    return calls.counts


def jamba():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    mixture = {"num_experts": 2, "num_experts_per_tok": 2, "use_mamba_kernels": False, "mamba_d_state": 2}
    return JambaForCausalLM(JambaConfig(vocab_size=128, num_hidden_layers=8, **sizes, **mixture))


def logs_its_loss(self, batch):
    self.log("loss", loss := parity.model_loss(self.model, batch), sync_dist=True)
    return loss


class LooksOnRankZero(parity.Task):
    def setup(self, stage):
        if self.trainer.is_global_zero:
            self.on_before_optimizer_step = lambda optimizer: None


class HooksLate(parity.Task):
    """Rank 0 hooks a weight at the last moment, and when it has a gradient already."""

    seen = None

    def on_before_backward(self, _):
        weight = self.model.model.layers[0].mlp.up_proj.weight
        if self.trainer.is_global_zero and weight.grad is not None and self.seen is None:
            self.seen = []
            weight.register_hook(lambda gradient: self.seen.append(gradient.shape == weight.shape))


def trade_unlike_tensors():
    """Whether each result and gradient is right. The last tensor has another width, as in latent attention."""
    group = Group(dist.group.WORLD.group_name, 2, rank := dist.get_rank())
    torch.manual_seed(0)
    wholes = [torch.randn(3, heads, 6, width).to(ranks.DEVICE) for heads, width in [(4, 5), (2, 5), (2, 7)]]
    chunks = [whole.chunk(2, 2)[rank].clone().requires_grad_() for whole in wholes]
    traded = all_to_all_together(chunks, 1, 2, group)
    sum(tensor.square().sum() for tensor in traded).backward()
    expected = [whole.chunk(2, 1)[rank] for whole in wholes] + [2 * chunk for chunk in chunks]
    return list(map(torch.equal, traded + [chunk.grad for chunk in chunks], expected))


def run_all():
    found = {name: count(options) for name, options in [("dp", {}), ("tp", TP), ("cp", CP)]}
    found["jamba"] = count({}, build=jamba)
    logging = type("Logging", (parity.Task,), {"training_step": logs_its_loss})
    found["accumulating"] = count({}, callbacks=list, task=logging, accumulate_grad_batches=2)
    found["clipping"] = count({}, gradient_clip_val=0.1)
    found["looking"] = count({}, task=LooksOnRankZero, gradient_clip_val=0.1)
    found["late hook"] = parity.assert_parity({"verify": False}, task=HooksLate, accumulate_grad_batches=2).seen
    return found | {"trade": trade_unlike_tensors()}


@pytest.fixture(scope="module")
def found():
    return ranks.run(2, run_all)[0]


@pytest.mark.parametrize("case", ["dp", "jamba"])
def test_a_step_with_all_callbacks_takes_one_host_message_and_two_all_reduces(found, case):
    assert [found[case][kind] for kind in ("host messages", "all-reduces", "broadcasts")] == [1, 2, 0]


def test_clipping_takes_the_monitors_norm_unless_a_hook_on_any_rank_could_change_it(found):
    assert (found["clipping"]["all-reduces"], found["looking"]["all-reduces"]) == (2, 3)


def test_a_micro_batch_that_logs_a_synced_value_takes_one_host_message(found):
    assert [found["accumulating"][kind] for kind in ("host messages", "broadcasts")] == [1, 0]


@pytest.mark.parametrize("case", ["tp", "cp"])
def test_ranks_that_share_a_batch_take_one_more_to_compare_it(found, case):
    assert found[case]["host messages"] == 2


def test_a_step_does_not_walk_the_module(found):
    assert found["dp"]["walks"] == 0


def test_queries_keys_and_values_travel_together(found):
    assert found["cp"]["all-to-alls"] == 2 * 2 * LAYERS  # into attention and out of it, forward and backward


def test_the_replicated_weights_of_a_block_share_one_all_reduce(found):
    assert found["tp"]["of weights"] == LAYERS


def test_a_hook_that_one_rank_adds_just_before_backward_is_called(found):
    assert found["late hook"] == [True] * 3


def test_tensors_of_unlike_widths_are_traded_too(found):
    assert found["trade"] == [True] * 6
