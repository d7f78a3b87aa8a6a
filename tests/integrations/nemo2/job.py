"""NeMo's own fine-tuning recipe, pointed at a tiny Llama and a few SQuAD-shaped questions."""

import json
import os
import random
from dataclasses import dataclass, field
from functools import cache

import fiddle
import lightning
import nemo_run
import torch
from nemo.collections import llm
from torch.distributed.tensor import DTensor

from tests.integrations.pretrained import WORDS, save_model
from tests.support import ranks


def write_assets(folder):
    save_model(folder / "model")
    chance = random.Random(0)

    def text():
        return " ".join(chance.choices(WORDS, k=chance.randint(1, 9)))

    questions = [
        {"id": str(number), "title": "", "context": text(), "question": text(), "answers": {"text": [text()]}}
        for number in range(64)
    ]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(map(json.dumps, questions)))
    return folder


def recipe(assets, folder, *, peft="none", steps=4, rows=4, accumulate=1):
    """In float32, with SGD at a high rate, so that a wrong update shows in the weights and in the next loss."""
    recipe = llm.recipes.hf_auto_model_for_causal_lm.finetune_recipe(
        dir=str(folder),
        model_name=str(assets / "model"),
        peft_scheme=peft,
        max_steps=steps,
        num_gpus_per_node=int(os.environ.get("WORLD_SIZE", 1)),
    )
    recipe.model.default_dtype = torch.float32
    recipe.trainer.accelerator = "cpu"
    recipe.trainer.accumulate_grad_batches = accumulate
    recipe.trainer.enable_progress_bar = False
    recipe.data.path_or_dataset = str(assets / "data")
    recipe.data.cache_dir = str(assets / "cache")
    recipe.data.micro_batch_size = rows
    recipe.data.num_workers = 0
    recipe.data.persistent_workers = False
    recipe.optim.optimizer_fn = nemo_run.Partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    recipe.optim.lr_scheduler.warmup_steps = 1
    recipe.optim.lr_scheduler.max_steps = 8
    return recipe


@dataclass
class Result:
    losses: dict = field(default_factory=dict)  # by step, as NeMo logs them
    tokens: list = field(default_factory=list)  # by step, what NeMo divides by the time for its tps
    weights: dict = field(default_factory=dict)


class Recorder(lightning.Callback):
    def __init__(self):
        self.result = Result()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.result.tokens.append(module.n_tok)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.result.losses[trainer.global_step] = trainer.callback_metrics["reduced_train_loss"].item()

    def on_train_end(self, trainer, module):
        for name, weight in module.named_parameters():
            self.result.weights[name] = (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()


def train(recipe):
    torch.manual_seed(0)
    finetune, recorder = fiddle.build(recipe), Recorder()
    finetune.keywords["trainer"].callbacks.append(recorder)
    finetune()
    return recorder.result


@cache
def without_us(assets, peft):
    """The reference: four steps of the recipe as NeMo runs it, on one rank."""
    return ranks.run(1, _train_stock, assets, peft)[0]


def _train_stock(assets, peft):
    return train(recipe(assets, ".", peft=peft))
