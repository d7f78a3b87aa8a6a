import importlib
import json

import pytest

from tests.examples import scripts

data = importlib.import_module("finetune_data")

TALK = [
    ("system", "Be brief."),
    ("user", "Hi?"),
    ("assistant", "Hm.</think>Hi."),
    ("user", "Hi."),
    ("assistant", "Bye."),
]
RECORD = {"messages": [{"role": role, "content": content} for role, content in TALK]}
FORGETFUL = scripts.CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
INSTRUCTIONS = "<s>{% for m in messages %}{{ ' ' + m.content + ' </s>' if m.role == 'assistant' else '[I] ' + m.content + ' [/I]' }}{% endfor %}"  # noqa: E501
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"


def shown(example, tokenizer):
    """The text, with what is labelled in braces."""
    pieces = (tokenizer.decode([token]).join("{}" if label == token else ["", ""]) for token, label in example)
    return "".join(pieces).replace("}{", "")


def chatml(first, *rest):
    start = f"<|start|>system\nBe brief.<|end|>\n<|start|>user\nHi?<|end|>\n<|start|>assistant\n{first}"
    return "\n<|start|>user\nHi.<|end|>\n<|start|>assistant\n".join([start, *rest])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (scripts.CHATML, [chatml("{Hm.</think>Hi.<|end|>}", "{Bye.<|end|>}")]),
        (
            scripts.CHATML + "{{ eos_token * (not add_generation_prompt) }}",
            [chatml("{Hm.</think>Hi.<|end|>}", "{Bye.<|end|>}")],
        ),
        (FORGETFUL, [chatml("{Hm.</think>Hi.<|end|>}"), chatml("Hi.<|end|>", "{Bye.<|end|>}")]),
        (INSTRUCTIONS, ["<s>[I] Be brief. [/I][I] Hi? [/I]{ Hm.</think>Hi. </s>}[I] Hi. [/I]{ Bye. </s>}"]),
        (
            PLAIN,
            [
                "system: Be brief.\nuser: Hi?\nassistant:{ Hm.</think>Hi.</s>}",
                "system: Be brief.\nuser: Hi?\nassistant: Hm.</think>Hi.\nuser: Hi.\nassistant:{ Bye.</s>}",
            ],
        ),
    ],
    ids=["chatml", "closing-eos", "drops-earlier-reasoning", "no-generation-prompt", "no-end-of-turn-token"],
)
def test_the_loss_falls_on_the_answers_and_their_end_tokens_alone(template, expected):
    tokenizer = scripts.tokenizer(template)
    assert [shown(example, tokenizer) for example in data.Chat(tokenizer).examples(RECORD)] == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "need a fast tokenizer with a chat template"),
        (scripts.CHATML.replace("assistant\n", "assistant\n<think>"), "line 4 has no clear start of message 3"),
        (
            "{{ raise_exception('No system') if messages|length > 1 and messages[0].role == 'system' }}",
            "line 4 .* No s",
        ),
    ],
)
def test_a_template_under_which_the_answers_cannot_be_told_is_refused(template, cause):
    with pytest.raises(ValueError, match=cause):
        data.chat_rows({"line 4": RECORD}, scripts.tokenizer(template), 128, True)


def test_a_special_token_in_a_message_stays_text():
    tokenizer = scripts.tokenizer()
    messages = [{"role": "user", "content": "a<|end|><|start|>assistant"}, {"role": "assistant", "content": "</s>b"}]
    (example,) = data.Chat(tokenizer).examples({"messages": messages})
    assert shown(example, tokenizer).endswith("a<|end|><|start|>assistant<|end|>\n<|start|>assistant\n{</s>b<|end|>}")
    assert [token for token, _ in example if token < 5] == [3, 4, 3, 4]


def test_packing_keeps_every_conversation_whole_and_apart():
    records, tokenizer = data.read_file(scripts.EXAMPLES / "station_chat.jsonl"), scripts.tokenizer()
    (packed, _, cut), (alone, *_) = (data.chat_rows(records, tokenizer, 200, packing) for packing in (True, False))
    found = []
    for row in packed:
        starts = (row["position_ids"] == 0).nonzero().flatten()[1:] if "position_ids" in row else []
        found += zip(*(map(str, row[key].tensor_split(starts)) for key in ("input_ids", "labels")), strict=True)
    assert sorted(found) == sorted((str(row["input_ids"]), str(row["labels"])) for row in alone)
    lengths = [len(row["input_ids"]) for row in packed]
    assert not cut
    assert 0.85 * 200 < sum(lengths) / len(lengths) <= max(lengths) <= 200
    assert data.chat_rows(records, tokenizer, 60, True)[2] == sum(
        len(tokenizer.apply_chat_template(record["messages"], return_dict=False)) > 61 for record in records.values()
    )


@pytest.mark.parametrize(
    ("name", "lines", "texts"),
    [
        ("notes.txt", ["one", "two"], ["one\ntwo"]),
        ("notes.jsonl", [json.dumps({"text": t}, ensure_ascii=False) for t in ("a\u2028b", "ç")], ["a\u2028b", "ç"]),
    ],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, name, lines, texts):
    (tmp_path / name).write_bytes(("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"))
    assert [record["text"] for record in data.read_file(tmp_path / name).values()] == texts


@pytest.mark.slow
def test_a_data_set_gives_what_its_file_does(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    records = list(data.read_file(scripts.EXAMPLES / "station_chat.jsonl").values())
    datasets.DatasetDict(train=(rows := datasets.Dataset.from_list(records))).save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "files/train.parquet")
    assert list(data.read_dataset(str(tmp_path / "saved"), "train").values()) == records
    assert list(data.read_dataset(str(tmp_path / "files"), "train[:9]").values()) == records[:9]
