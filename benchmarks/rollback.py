"""What ``Rollback`` heals, that it leaves healthy runs alone, and what it costs.

    python benchmarks/rollback.py [--part divergences healthy] [--only NAME ...]

The divergences are planted in a fine-tuning of pythia-14m on Python's own documentation, with the vocabulary cut to the
tokens of that text. The healthy runs train a tiny model of the same family from scratch, on the text's bytes.
"""

import argparse
import inspect
import logging
import math
import tempfile
import time
import warnings
from collections import Counter
from copy import deepcopy
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import lightning as L
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

from lightning_safety import Rollback
from lightning_safety.callbacks._healing.examiner import Examiner
from lightning_safety.callbacks._healing.history import History

MODEL, TEXT = "EleutherAI/pythia-14m", " ".join(" ".join(topics.values()).split())
STEPS, WARM_UP, LENGTH = 300, 30, 32
SECONDS = Counter()


def adamw(parameters, lr=1e-3):
    return torch.optim.AdamW(parameters, lr, fused=True)


class Run(L.LightningModule):
    """``fault(module, optimizer, steps)`` is called before each batch from its step on, with the steps since."""

    def __init__(self, model, batches, optimizer=adamw, schedule=None, weight=None, fault=None):
        super().__init__()
        self.model, self.batches, self.optimizer = deepcopy(model).train(), batches, optimizer
        self.schedule, self.weight, self.fault = schedule, weight, fault

    def on_train_batch_start(self, batch, batch_idx):
        if self.fault and self.global_step >= DIVERGENCES[self.fault]:
            with torch.no_grad():
                self.fault(self.model, self.trainer.optimizers[0], self.global_step - DIVERGENCES[self.fault])

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss * (self.weight(self.global_step) if self.weight else 1)

    def train_dataloader(self):
        return DataLoader(self.batches, batch_size=None)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedules = [{"scheduler": self.schedule(optimizer), "interval": "step"}] if self.schedule else []
        return [optimizer], schedules


def fit(run, rollback=None, **options):
    """The (from, to) steps of the rollbacks."""
    torch.manual_seed(0)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [rollback] if rollback else []
        L.Trainer(default_root_dir=folder, devices=1, max_steps=STEPS, callbacks=callbacks, **quiet, **options).fit(run)
    return [(entry["step"], entry["to_step"]) for entry in rollback.state_dict()["rollbacks"]] if rollback else []


def sample(tokens, count, rows=4, length=LENGTH):
    starts = torch.randint(len(tokens) - length, (count, rows, 1))
    return list(tokens[starts + torch.arange(length)])


# The divergences


def learning_rate_spike(model, optimizer, steps):
    if steps < 3:
        optimizer.param_groups[0]["lr"] *= 300


def nan_weight(model, optimizer, steps):
    if steps == 0:
        model.gpt_neox.layers[2].mlp.dense_h_to_4h.weight[0, 0] = math.nan


def flipped_bit(model, optimizer, steps):
    if steps == 0:
        model.gpt_neox.layers[3].mlp.dense_4h_to_h.weight.view(torch.int32)[5, 7] ^= 1 << 30


def corrupt_moments(model, optimizer, steps):
    for state in optimizer.state.values() if steps == 0 else ():
        state["exp_avg"].mul_(3e3)


def lost_shard(model, optimizer, steps):
    """What one of two ranks would hold of a block is wiped."""
    for weight in model.gpt_neox.layers[1].parameters() if steps == 0 else ():
        weight[: len(weight) // 2] = 0


def slow_drift(model, optimizer, steps):
    """Noise of 3% of each matrix's size in every step, for 40 steps."""
    for weight in (weight for weight in model.parameters() if weight.ndim == 2 and steps < 40):
        weight.add_(torch.randn_like(weight), alpha=0.03 * weight.std())


# Each begins at another distance from the snapshot of step 100, and the drift runs across that of step 200.
DIVERGENCES = {
    learning_rate_spike: 120,
    corrupt_moments: 140,
    lost_shard: 150,
    flipped_bit: 160,
    slow_drift: 180,
    nan_weight: 199,
}


def real_model():
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    used, tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids).unique(return_inverse=True)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight = torch.nn.Parameter(table.weight[used].detach())
    model.config.vocab_size = len(used)
    return model, tokens


def timed(owner, name):
    method = getattr(owner, name)

    def call(*args, **kwargs):
        began = time.process_time()
        result = method(*args, **kwargs)
        SECONDS[name] += time.process_time() - began
        return result

    return mock.patch.object(owner, name, call)


def divergences(only):
    model, tokens = real_model()
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    held_out, batches = rows[:256], rows[256:].split(4)[:STEPS]
    schedule = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min((step + 1) / WARM_UP, 1 - 0.9 * step / STEPS))

    @torch.no_grad()
    def held_out_loss(model):
        return model.eval()(held_out, labels=held_out).loss.item()

    def result(fault, rollback):
        run = Run(model, batches, partial(adamw, lr=5e-5), schedule, fault=fault)
        history = fit(run, rollback)
        return held_out_loss(run.model), history

    print(f"Before training: held-out loss {held_out_loss(model):.3f}")
    with (
        timed(L.Trainer, "fit"),
        timed(Rollback, "_review"),
        timed(History, "take"),
        timed(History, "compare"),
        timed(Examiner, "non_finite"),
    ):
        clean, history = result(None, Rollback())
    print(f"Clean run: held-out loss {clean:.3f}, rollbacks {history}, {SECONDS['fit'] / STEPS * 1e3:.0f} ms a step")
    share = {name: seconds / SECONDS["fit"] for name, seconds in SECONDS.items()}
    print(
        f"Of its processor time, snapshots took {share['take'] + share['non_finite']:.2%}, probes "
        f"{share.get('compare', 0):.2%}, and all reviews, with both, {share['_review']:.2%}"
    )
    for fault in (fault for fault in DIVERGENCES if not only or fault.__name__ in only):
        (healed, history), (unhealed, _) = result(fault, Rollback()), result(fault, None)
        print(
            f"{fault.__name__:20} at {DIVERGENCES[fault]}: with {healed:.3f} ({healed / clean - 1:+.1%}), "
            f"without {unhealed:.3f} ({unhealed / clean - 1:+.0%}), rollbacks {history}",
            flush=True,
        )


# The healthy runs


def healthy_runs():
    """By name, the arguments of ``Run`` and those of the Trainer."""
    prose, code = (torch.tensor(list(text.encode())) % 128 for text in (TEXT, inspect.getsource(argparse)))
    noise, easy, half = torch.randint(128, (100_000,)), prose[:40].repeat(50), STEPS // 2
    usual = {"batches": sample(prose, STEPS)}
    return {
        "one_short_row": ({"batches": sample(prose, STEPS, 1, 8)}, {}),
        "one_row_of_mixed_data": ({"batches": sample(torch.cat([easy, prose[:2000], noise[:500]]), STEPS, 1)}, {}),
        "warm_up": (usual | {"schedule": partial(lr_scheduler.LinearLR, start_factor=1e-3, total_iters=200)}, {}),
        "warm_restarts": (usual | {"schedule": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=60)}, {}),
        "one_cycle": (usual | {"schedule": partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=STEPS + 1)}, {}),
        "high_rate": (usual | {"optimizer": partial(adamw, lr=0.05)}, {}),
        "sgd": (usual | {"optimizer": partial(torch.optim.SGD, lr=0.2, momentum=0.9)}, {}),
        "many_epochs": ({"batches": sample(prose, 25)}, {}),
        "learnt_by_heart": ({"batches": sample(prose, 2)}, {}),
        "easy_to_hard_each_epoch": ({"batches": sample(easy, 40) + sample(prose, 40)}, {}),
        "prose_then_code": ({"batches": sample(prose, half) + sample(code, half)}, {}),
        "prose_then_noise": ({"batches": sample(prose, half) + sample(noise, half)}, {}),
        "easy_then_prose": ({"batches": sample(easy, 70) + sample(prose, STEPS)}, {}),
        "easy_then_noise": ({"batches": sample(easy, 70) + sample(noise, STEPS)}, {}),
        "a_stretch_of_code": ({"batches": sample(prose, half) + sample(code, 30) + sample(prose, half)}, {}),
        "ever_harder": (
            {
                "batches": [
                    torch.where(torch.rand(b.shape) < i / STEPS, b % 7 * 9, b) for i, b in enumerate(usual["batches"])
                ]
            },
            {},
        ),
        "outliers": (
            {"batches": [noise[:64][None] if i % 23 < 2 else b for i, b in enumerate(sample(easy, STEPS))]},
            {},
        ),
        "loss_weight_triples": (usual | {"weight": lambda step: 1 if step < half else 3}, {}),
        "accumulation": ({"batches": sample(prose, 101, 1)}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
        "bf16": (usual, {"precision": "bf16-mixed"}),
    }


def healthy(only, every_n_steps):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=128, hidden_dropout=0.05, **sizes))
    runs = {name: run for name, run in healthy_runs().items() if not only or name in only}
    fired = 0
    for name, (arguments, options) in runs.items():
        run = Run(model, **({"optimizer": partial(adamw, lr=0.01)} | arguments))
        with mock.patch.object(History, "compare", autospec=True, side_effect=History.compare) as compare:
            history = fit(run, Rollback(every_n_steps, max_rollbacks=None), **options)
        fired += bool(history)
        print(f"{name:24} comparisons {compare.call_count:2}, rollbacks {history}", flush=True)
    print(f"{fired} of {len(runs)} healthy runs were rolled back")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=["divergences", "healthy"], default=["divergences", "healthy"])
    parser.add_argument("--only", nargs="+", help="the names of the runs")
    parser.add_argument("--every-n-steps", type=int, default=100, help="for the healthy runs")
    parser.add_argument("--seed", type=int, default=0, help="for the data's order and the tiny model's weights")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    if "divergences" in arguments.part:
        torch.manual_seed(arguments.seed)
        divergences(arguments.only)
    if "healthy" in arguments.part:
        torch.manual_seed(arguments.seed)
        healthy(arguments.only, arguments.every_n_steps)


if __name__ == "__main__":
    main()
