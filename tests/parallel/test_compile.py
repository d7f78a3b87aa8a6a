"""``compile`` makes the update of one plain process from few, whole graphs, or says why it cannot."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP, TP

COMPILE = {"compile": True}

pytestmark = pytest.mark.slow


def record_graphs(backend="aot_eager"):
    """Have this rank compile with a backend that writes no code. Returns the graphs of blocks, as they are made."""
    graphs, compile_graph = [], torch._dynamo.lookup_backend(backend)

    def record(graph, inputs):
        if any("linear" in part.code for part in graph.modules()):
            graphs.append(graph)
        return compile_graph(graph, inputs)

    torch.compile = partial(torch.compile, backend=record)
    return graphs


def check(options, build=models.model, kind="packed"):
    graphs = record_graphs()
    parity.assert_parity(COMPILE | options, build=build, rows=models.rows(4, 13, kind))
    return len(graphs)


def checkpointed_by_itself():
    model = models.model("qwen3")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


@pytest.mark.parametrize(
    ("options", "build"),
    [(SP | {"activation_checkpointing": "selective"}, models.model), (CP, checkpointed_by_itself)],
    ids=["sp", "cp"],
)
def test_all_blocks_share_one_graph(options, build):
    assert ranks.run(2, check, options, build) == [1, 1]


def check_inductor():
    parity.assert_parity(COMPILE | RECOMPUTE | {"fused_loss": True}, rows=models.rows(4, 13, "full"))


def test_the_real_compiler_with_the_fused_loss():
    ranks.run(1, check_inductor)


def with_one_hooked_block():
    model = models.model()
    model.model.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2)
    return model


def test_a_block_with_a_hook_of_its_own_gets_its_own_graph():
    assert ranks.run(1, check, {}, with_one_hooked_block) == [2]


def graphs_by_length(lengths):
    graphs, counts = record_graphs("eager"), []

    def step(model, batch):
        loss = model(**batch).loss  # with the cache that models make by default
        counts.append(len(graphs))
        return loss

    batches = [default_collate(models.rows(2, length)) for length in lengths]
    parity.trainer(COMPILE | CP).fit(parity.Task(models.model(), step), parity.loader(batches))
    return counts


def test_new_lengths_stop_compiling():
    for counts in ranks.run(2, graphs_by_length, [12, 17, 20, *range(21, 34)]):
        assert counts[0] == 1
        assert counts[2] == counts[-1] <= 3


def bytes_kept(options):
    record_graphs()
    sizes = []

    def keep(tensor):
        if tensor.shape[:1] == (3 * 40,) or tensor.shape[:2] == (3, 40):
            sizes.append(tensor.nbytes)
        return tensor

    def step(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return model.model(batch["input_ids"]).last_hidden_state.sum()

    batch = default_collate(models.rows(3, 40, "full"))
    parity.trainer(COMPILE | options).fit(parity.Task(models.model(), step), parity.loader([batch]))
    return sum(sizes)


def test_a_compiled_block_is_really_recomputed():
    (kept,), (recomputed,) = ranks.run(1, bytes_kept, {}), ranks.run(1, bytes_kept, RECOMPUTE)
    assert recomputed < kept / 2


def with_graph_break():
    model = models.model()
    model.model.layers[1].mlp.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    return model


def check_graph_break():
    with pytest.warns(UserWarning, match="compile=True cannot make one graph of LlamaDecoderLayer: .*disable"):
        check(TP | RECOMPUTE, with_graph_break)


def test_a_graph_break_is_reported_and_stays_exact():
    ranks.run(2, check_graph_break)


def check_dispatch_mode():
    def step(model, batch):
        with FlopCounterMode(display=False):
            return parity.model_loss(model, batch)

    record_graphs()
    with pytest.warns(UserWarning, match="compile=True cannot make one graph"):
        parity.assert_parity(COMPILE | CP | RECOMPUTE, step=step)


def test_a_block_that_is_not_traced_is_reported_and_stays_exact():
    ranks.run(2, check_dispatch_mode)


def generate():
    graphs, prompt, generated = record_graphs(), torch.tensor([[5, 6, 7]]), []

    def step(model, batch):
        generated.append(model.generate(prompt.to(batch["labels"].device), max_new_tokens=4, do_sample=False).cpu())

    parity.trainer(COMPILE).fit(parity.Task(models.model(), step), parity.loader([default_collate(models.rows())]))
    assert generated[0].equal(models.model().generate(prompt, max_new_tokens=4, do_sample=False))
    assert not graphs


def test_generation_keeps_its_cache_and_compiles_nothing():
    ranks.run(1, generate)


def fit_with(settings):
    if os.environ["RANK"] == "0":
        record_graphs()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("empty").absolute())
    with torch._dynamo.config.patch(settings) if settings else without_compiler():
        module = parity.Task(models.model(), lambda *_: pytest.fail("a step began"))
        parity.trainer(COMPILE).fit(module, parity.loader([default_collate(models.rows())]))


def without_compiler():
    import torch._inductor.config

    return torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)})


@pytest.mark.skipif(ranks.ON_GPU, reason="a GPU needs no C++ compiler")
def test_a_missing_compiler_on_one_rank_is_refused_on_all():
    first, second = ranks.launch(2, fit_with, {})
    assert first.error.startswith("ValueError: compile=True cannot work: ")
    assert second.error == first.error
    assert "(on rank 1)" in first.error
    assert "/no/such/compiler" in second.error


def test_a_compiler_that_is_switched_off_is_refused():
    (outcome,) = ranks.launch(1, fit_with, {"disable": True})
    assert "ValueError: compile=True cannot work: torch.compile runs its function uncompiled" in outcome.error
