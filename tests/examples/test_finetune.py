import json
import os
import re
import runpy
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, pre_tokenizers, trainers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.support import models, ranks

SCRIPT = ranks.ROOT / "examples" / "finetune.py"
EXAMPLE = runpy.run_path(str(SCRIPT))  # by path, since one of NeMo's dependencies installs a package named examples


def small_model_flags(folder):
    """Save a tiny model and its tokenizer, and return the flags that train it."""
    words = Tokenizer(WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    learner = trainers.WordLevelTrainer(vocab_size=models.VOCABULARY, special_tokens=["<unk>", "<s>", "</s>"])
    words.train([str(SCRIPT.with_name("station_log.txt"))], learner)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    models.model().save_pretrained(folder)
    return ["--model", str(folder), "--seq-length", "32", "--lr", "0.01"]


def run_script(flags, folder, **variables):
    command = [sys.executable, SCRIPT, *flags]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_trained_and_exported(output, folder):
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", output))
    assert after < before
    (exported,) = (path.parent for path in folder.glob("finetuned/**/tokenizer.json"))
    assert AutoModelForCausalLM.from_pretrained(exported).config.vocab_size == models.VOCABULARY
    assert AutoTokenizer.from_pretrained(exported).eos_token == "</s>"


@pytest.mark.skipif(ranks.ON_GPU, reason="Lightning's launcher gives each rank a GPU of its own")
@pytest.mark.slow
def test_the_example_starts_its_own_ranks_and_lowers_the_perplexity(tmp_path):
    layout = ["--devices=2", "--tp-size=2", "--sequence-parallel", "--enable-grad-ckpt", "--liger"]
    output = run_script(small_model_flags(tmp_path / "model") + layout, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert_trained_and_exported(output, tmp_path)
    assert output.count("--liger is off") == 1


@pytest.mark.parametrize(
    ("name", "lines", "texts"),
    [
        ("notes.txt", ["one", "two"], ["one\ntwo"]),
        ("notes.jsonl", [json.dumps({"text": t}, ensure_ascii=False) for t in ("a\u2028b", "ç")], ["a\u2028b", "ç"]),
    ],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, name, lines, texts):
    (tmp_path / name).write_bytes(("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"))
    assert EXAMPLE["read_texts"](tmp_path / name) == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n\n", "empty"),
        (b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        (b'\n{"body": "a"}\n', "line 2 is not of the form"),
        (b"\xff\xfe", "utf-8"),
    ],
)
def test_bad_data_gets_one_line(tmp_path, monkeypatch, content, cause):
    path = tmp_path / "data.jsonl"
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--data", str(path)])
    with pytest.raises(SystemExit, match=rf"^Cannot use --data .*{cause}.*\Z"):
        EXAMPLE["main"]()
