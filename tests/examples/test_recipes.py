"""Each recipe's printed loss, against the textbook formula on its saved model, one unpadded row at a time."""

import json
import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.examples import scripts
from tests.support import ranks

pytestmark = pytest.mark.skipif(ranks.ON_GPU, reason="the reference is computed in fp32")


def run_both(flags, folder):
    for name in ("reward_model", "dpo"):
        scripts.run_on_this_rank(name, [*flags, "--out", name], folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    flags = [*scripts.small_model_flags(folder / "base"), "--devices=2", "--max-steps=4", "--lr=0.001"]
    output = scripts.output_of(2, run_both, flags, folder)
    return folder, [float(loss) for loss in re.findall(r"Held-out loss: ([\d.]+)", output)]


@torch.no_grad()
def held_out_loss(folder, reward):
    """``reward`` gets the tokens, and the number of those that are the prompt."""
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for pair in map(json.loads, (scripts.EXAMPLES / "station_pairs.jsonl").read_text().splitlines()[-4:]):
        prompt = tokenizer.encode(f"<|start|>user\n{pair['prompt']}<|end|>\n<|start|>assistant\n")
        chosen, rejected = (
            reward(torch.tensor([prompt + tokenizer.encode(f"{pair[side]}<|end|>")]), len(prompt))
            for side in ("chosen", "rejected")
        )
        losses.append(math.log1p(math.exp(rejected - chosen)))
    return sum(losses) / len(losses)


def test_the_reward_model_learns_to_prefer_the_chosen_answers(trained):
    folder, (printed, _) = trained
    model = AutoModelForSequenceClassification.from_pretrained(folder / "reward_model/model")
    loss = held_out_loss(folder / "reward_model/model", lambda tokens, _: model(tokens).logits.item())
    assert loss == pytest.approx(printed, abs=1e-3)
    assert loss < 0.8 * math.log(2)


def test_dpo_makes_the_chosen_answers_likelier(trained):
    folder, (_, printed) = trained
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("dpo/model", "base"))

    def reward(tokens, start):
        ratios = policy(tokens).logits.log_softmax(-1) - reference(tokens).logits.log_softmax(-1)
        return 0.1 * sum(ratios[0, place - 1, tokens[0, place]].item() for place in range(start, tokens.shape[1]))

    loss = held_out_loss(folder / "dpo/model", reward)
    assert loss == pytest.approx(printed, abs=1e-3)
    assert loss < 0.8 * math.log(2)
