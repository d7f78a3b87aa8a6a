import json
import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.examples import scripts
from tests.support import ranks

CHATS = scripts.EXAMPLES / "station_chat.jsonl"


def assert_trained_and_exported(output, folder):
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", output))
    assert after < before
    assert "\nAnswer: " in output
    (exported,) = (path.parent for path in folder.glob("finetuned/**/tokenizer.json"))
    assert AutoModelForCausalLM.from_pretrained(exported).config.vocab_size == scripts.VOCABULARY
    assert AutoTokenizer.from_pretrained(exported).eos_token == "</s>"


@pytest.mark.skipif(ranks.ON_GPU, reason="Lightning's launcher gives each rank a GPU of its own")
@pytest.mark.slow
def test_the_example_starts_its_own_ranks_and_lowers_the_perplexity(tmp_path):
    flags = ["--devices=2", "--tp-size=2", "--sequence-parallel", "--enable-grad-ckpt", "--liger", "--seq-length=32"]
    output = scripts.run_script(
        scripts.small_model_flags(tmp_path / "model") + flags, tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert_trained_and_exported(output, tmp_path)
    assert output.count("--liger is off") == 1


def held_out_loss(model, tokenizer):
    """Of the last five conversations, one at a time, by the marks that transformers itself understands."""
    marked = scripts.CHATML.replace(
        "{{ m.content }}<|end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{{ '' }}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '' }}",
    )
    total = count = 0
    for line in CHATS.read_text().splitlines()[-5:]:
        options = {"chat_template": marked, "return_dict": True, "return_assistant_tokens_mask": True}
        row = tokenizer.apply_chat_template(json.loads(line)["messages"], **options)
        tokens, is_answer = torch.tensor([row["input_ids"]]), torch.tensor([row["assistant_masks"]]).bool()
        total += model(tokens, labels=tokens.masked_fill(~is_answer, -100)).loss.item() * int(is_answer.sum())
        count += int(is_answer.sum())
    return total / count


def train_and_go_on(flags, folder):
    scripts.run_on_this_rank("finetune", [*flags, "--max-steps=3"], folder)
    torch.distributed.barrier()
    scripts.run_on_this_rank("finetune", [*flags, "--max-steps=5", "--merge"], folder)
    torch.distributed.barrier()
    (other := folder / f"other-{torch.distributed.get_rank()}.jsonl").write_text(CHATS.read_text().partition("\n")[2])
    for change, name in [(["--data", other], "its data"), (["--lr=0.5"], "--lr")]:
        with pytest.raises(SystemExit, match=f"differs from this one in {name}"):
            scripts.run_on_this_rank("finetune", [*flags, "--max-steps=5", *change], folder)


@pytest.mark.skipif(ranks.ON_GPU, reason="the reference is computed in fp32")
@pytest.mark.slow
@pytest.mark.parametrize("extra", [[], ["--load-in-4bit"]], ids=["lora", "qlora"])
def test_a_chat_run_resumes_and_its_export_has_the_held_out_loss_that_it_printed(tmp_path, extra):
    if extra:
        pytest.importorskip("bitsandbytes")
    flags = [*scripts.small_model_flags(tmp_path / "model"), "--data", CHATS, "--devices=2", "--lora-rank=4", *extra]
    output = scripts.output_of(2, train_and_go_on, [*flags, "--save-every=2", "--accumulate=2"], tmp_path)
    before, after_3, _, after_5 = map(float, re.findall(r"\(loss ([\d.]+)\)", output))
    assert after_5 < after_3 < before
    assert "Restored all states" in output
    assert (tmp_path / "finetuned/model-step-3/adapter_model.safetensors").exists()
    merged = tmp_path / "finetuned/merged-step-5"
    exported = AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)
    assert held_out_loss(*exported) == pytest.approx(after_5, abs=1e-3)


HELLO = b'{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}\n'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n\n", "empty"),
        (b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        (b'\n{"body": "a"}\n', "line 2 is not of the form"),
        (b'{"text": "a"}\r\n\r\n\xff\xfe', "line 3 is not valid utf-8"),
        (b'{"text": "\\ud800"}', "line 1 is not valid utf-8"),
        (HELLO + b'{"text": "a"}', 'line 2 is not of the form {"messages"'),
        (HELLO + HELLO.replace(b'"b"', b"3"), "line 2 is not of the form .* message 2"),
        (HELLO + b"\n" + HELLO.replace(b"assistant", b"user"), "line 3 has no answer"),
        (HELLO + HELLO.replace(b"assistant", b"Assistant"), "line 2 has the role 'Assistant' in message 2"),
        (HELLO + HELLO.replace(b'"content": "b"', b'"tool_calls": [{"name": "f"}]'), "line 2 has tool_calls in"),
        (HELLO, "needs two conversations"),
    ],
)
def test_bad_data_gets_one_line(tmp_path, monkeypatch, content, cause):
    import finetune

    path = tmp_path / "data.jsonl"
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setattr(finetune.AutoTokenizer, "from_pretrained", lambda _: scripts.tokenizer())
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--data", str(path)])
    with pytest.raises(SystemExit, match=rf"^Cannot use --data .*{cause}.*\Z"):
        finetune.main()
