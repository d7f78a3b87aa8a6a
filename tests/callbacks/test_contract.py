"""What holds for every callback, under every strategy."""

import copy
import functools
import math
import pickle
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_safety
from lightning_safety import GradientHealthMonitor, MemoryMonitor, ThroughputMeter, safety_callbacks
from tests.support import monitored, ranks
from tests.support.monitored import LAYOUTS, Regression, Tuned

CLASSES = [type(callback) for callback in safety_callbacks()]
BATCHES = monitored.batches(4, last=2)
every_class = pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


class Messages(TorchDispatchMode):
    """Counts the collectives that torch is asked for. A host message counts once for each of its hops."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "c10d" and function is not torch.ops.c10d.recv_.default
        return function(*args, **(kwargs or {}))


def count_messages(callbacks):
    """The messages that the callbacks send from each of their hooks of a step, by hook."""
    counts = Counter()

    def counted(hook, name, *args, **kwargs):
        with Messages() as messages:
            hook(*args, **kwargs)
        counts[name] += messages.count

    hooks = ["on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_zero_grad"]
    for callback in callbacks:
        for name in [*hooks, "on_before_optimizer_step", "on_train_batch_end"]:
            setattr(callback, name, functools.partial(counted, getattr(callback, name), name))
    return counts


def observe(layout):
    """One run without the callbacks and one with them all."""
    bare = monitored.trainer(layout, [])
    bare.fit(Tuned(BATCHES))
    seen = {"bare_weights": monitored.weights(bare)}

    callbacks = copy.deepcopy(pickle.loads(pickle.dumps(safety_callbacks())))
    messages = count_messages(callbacks)
    watched = monitored.trainer(layout, callbacks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watched.fit(Tuned(BATCHES))
    ours = [str(warning.message) for warning in caught if "lightning_safety" in Path(warning.filename).parts[-3:]]
    return seen | {
        "weights": monitored.weights(watched),
        "log": watched.logger.steps,
        "warnings": ours,
        "messages": +messages,
    }


@functools.cache
def observed(layout):
    return monitored.on_ranks(layout, observe)


@every_layout
def test_watching_leaves_a_healthy_run_as_it_is(layout):
    for rank in observed(layout):
        torch.testing.assert_close(rank["weights"], rank["bare_weights"], rtol=0, atol=1e-6 if ranks.ON_GPU else 0)
        assert rank["warnings"] == []


@every_layout
def test_all_ranks_log_the_same_finite_figures(layout):
    log = observed(layout)[0]["log"]
    assert all(rank["log"] == log for rank in observed(layout))
    assert list(log) == [0, 1, 2, 3]
    assert all(math.isfinite(value) for metrics in log.values() for value in metrics.values())
    rates = "tokens_per_sec tokens_per_sec_per_device samples_per_sec step_time_sec tflops_per_device eta_sec"
    expected = {f"throughput/{key}" for key in f"{rates} data_wait_fraction padding_fraction slowest_rank".split()}
    assert expected | {"memory/host_used_gib", "memory/host_limit_gib", "grad/skipped_steps", "grad/spikes"} <= set(
        log[3]
    )


@every_layout
def test_totals_equal_a_count_by_hand(layout):
    tokens = samples = 0
    for batch, metrics in zip(BATCHES, observed(layout)[0]["log"].values(), strict=True):
        tokens += sum(row["attention_mask"].tolist().count(1) for row in batch)
        samples += len(batch)
        assert (metrics["throughput/tokens"], metrics["throughput/samples"]) == (tokens, samples)


@every_layout
def test_flops_do_not_depend_on_the_layout(layout):
    def last_step(name):
        metrics = observed(name)[0]["log"][3]
        return metrics["throughput/tflops_per_device"] * metrics["throughput/step_time_sec"] * LAYOUTS[name][0]

    assert last_step(layout) == pytest.approx(last_step("one_device"), rel=1e-5)


@every_layout
def test_gradient_norms_equal_those_of_one_plain_process(layout):
    # Our strategy weights each rank's loss by its tokens, and the others take the mean of the ranks' means.
    expected = monitored.plain_gradients(BATCHES, shares=1 if layout.startswith("safe") else LAYOUTS[layout][1])
    for gradients, metrics in zip(expected, observed(layout)[0]["log"].values(), strict=True):

        def norm(prefix, gradients=gradients):
            return torch.cat([g.flatten() for name, g in gradients.items() if name.startswith(prefix)]).norm().item()

        blocks = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
        want = {"grad/norm": norm("")} | {f"grad/block_norm/model.{block}": norm(block) for block in blocks}
        want["grad/max_norm"] = want["grad/norm"]  # every step is logged
        assert {key: value for key, value in metrics.items() if "norm" in key} == pytest.approx(want, rel=1e-4)


@every_layout
def test_a_step_costs_one_message_beside_the_gradient_norm(layout):
    hops = math.log2(LAYOUTS[layout][0])
    each = {"on_before_optimizer_step": len(BATCHES), "on_train_batch_end": len(BATCHES) * hops}
    assert observed(layout)[0]["messages"] == (each if hops else {})


class Validated(Regression):
    def val_dataloader(self):
        return self.train_dataloader()

    def validation_step(self, batch):
        self.log("error", (self.net(batch[0]) - batch[1]).abs().mean(), sync_dist=True)


def use_each_alone(layout):
    for kind in CLASSES:
        callback, module = kind(), Validated(2)
        trainer = monitored.trainer(layout, [callback], logger=False)
        trainer.validate(module, verbose=False)
        trainer.fit(module)
        trainer.validate(module, verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)
        assert trainer.global_step == 4
        assert "save_checkpoint" not in vars(trainer)
        assert "step" not in vars(trainer.optimizers[0])
        del callback.log, callback.log_dict  # Lightning's, which hold the module
        pickle.dumps(callback)


@pytest.mark.parametrize("layout", ["one_device", "ddp", "safe_dp"])
def test_each_works_alone_without_a_logger_over_several_calls(layout):
    monitored.on_ranks(layout, use_each_alone)


def resume(layout, folder):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    options = {"log_every_n_steps": 2, "enable_checkpointing": True, "max_epochs": 2}
    whole = monitored.trainer(layout, [*safety_callbacks(), saver], **options)
    whole.fit(Tuned(BATCHES[:3]))
    resumed = monitored.trainer(layout, [*safety_callbacks(), ModelCheckpoint(folder, save_top_k=0)], **options)
    resumed.fit(Tuned(BATCHES[:3]), ckpt_path=folder / "step=3.ckpt")
    return [(trainer.logger.steps[5], trainer.callbacks[2].state_dict()) for trainer in (whole, resumed)]


@pytest.mark.parametrize("layout", ["ddp", "model_parallel_dp", "safe_tp"])
def test_a_resume_between_logged_steps_keeps_the_totals_and_the_history(layout, tmp_path):
    (whole, whole_state), (resumed, resumed_state) = monitored.on_ranks(layout, resume, tmp_path)[0]
    assert resumed["throughput/samples"] == 24
    assert resumed["throughput/tokens"] == whole["throughput/tokens"]
    assert resumed_state["norms"]["0"]["history"] == pytest.approx(whole_state["norms"]["0"]["history"], abs=1e-5)


@pytest.mark.parametrize("kind", [ThroughputMeter, MemoryMonitor, GradientHealthMonitor])
def test_state_from_a_later_release_is_refused(kind):
    with pytest.raises(ValueError, match=r"version 99 .* Upgrade"):
        kind().load_state_dict(kind().state_dict() | {"version": 99})


@every_class
def test_each_is_exported_and_can_be_set_from_yaml(kind, tmp_path):
    assert getattr(lightning_safety, kind.__name__) is getattr(lightning_safety.callbacks, kind.__name__) is kind
    config = tmp_path / "config.yaml"
    config.write_text(f"trainer:\n  logger: false\n  callbacks:\n  - class_path: lightning_safety.{kind.__name__}\n")
    with mock.patch("sys.argv", ["train"]):
        cli = LightningCLI(
            Regression, args=[f"--config={config}", "--model.steps=1"], run=False, seed_everything_default=False
        )
    assert type(cli.trainer.callbacks[0]) is kind


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (ThroughputMeter, "count_tokens", "input_ids"),
        (ThroughputMeter, "flops_per_token", -1),
        (ThroughputMeter, "peak_tflops", float("nan")),
        (ThroughputMeter, "peak_tflops", "989"),
        (MemoryMonitor, "stop_before_limit", "no"),
        (GradientHealthMonitor, "max_consecutive_skips", 0),
        (GradientHealthMonitor, "max_consecutive_skips", 2.5),
        (GradientHealthMonitor, "max_consecutive_skips", True),
        (GradientHealthMonitor, "skip_spikes", 3),
    ],
)
def test_a_wrong_argument_fails_in_the_constructor(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* not {value!r}"):
        kind(**{name: value})


def test_a_given_instance_takes_the_place_of_its_class():
    class Own(MemoryMonitor):
        pass

    own = Own()
    assert [own if kind is MemoryMonitor else kind for kind in CLASSES] == [
        callback if callback is own else type(callback) for callback in safety_callbacks(own)
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [([Callback()], "beside it"), ([MemoryMonitor], "takes instances"), ([MemoryMonitor(), MemoryMonitor()], "two of")],
)
def test_what_has_no_place_in_the_set_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        safety_callbacks(*given)
