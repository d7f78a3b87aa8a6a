"""The examples as a user runs them, on a tiny model with a tokenizer of its own."""

import importlib
import os
import subprocess
import sys

from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from tests.support import models, ranks

EXAMPLES = ranks.ROOT / "examples"
sys.path.append(str(EXAMPLES))  # not as a package, since one of NeMo's dependencies installs one of that name

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 400


def tokenizer(template=CHATML):
    pieces = Tokenizer(BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    learner = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    pieces.train_from_iterator([(EXAMPLES / "station_chat.jsonl").read_text()], learner)
    return PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", chat_template=template)


def small_model_flags(folder):
    """Save a tiny model and its tokenizer, and return the flags that train it."""
    tokenizer().save_pretrained(folder)
    models.model(vocab_size=VOCABULARY, max_position_embeddings=256).save_pretrained(folder)
    return ["--model", str(folder), "--lr", "0.01"]


def run_on_this_rank(name, flags, folder):
    os.chdir(folder)
    sys.argv = [f"{name}.py", *map(str, flags)]
    importlib.import_module(name).main()
    sys.stdout.flush()


def output_of(size, function, *args):
    outcomes = ranks.launch(size, function, *args)
    assert not any(outcome.exitcode for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return outcomes[0].output


def run_script(flags, folder, **variables):
    command = [sys.executable, EXAMPLES / "finetune.py", *flags]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout
