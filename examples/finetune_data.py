"""From a file or a data set to rows of tokens, for the scripts beside this one. Every error names its line."""

import json
import re
import sys
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from jinja2 import TemplateError

IGNORED = -100  # the label of a token that has no loss
MAX_DATA_MB = 50  # all data are tokenized in memory, on every rank
MAX_HELD_OUT = 32  # rows of text, or conversations
FORMS = {"text": '{"text": "..."}', "messages": '{"messages": [{"role": "...", "content": "..."}, ...]}'}
ROLES = ("system", "developer", "user", "assistant", "tool")
Records = dict[str, dict]  # each under its place, such as "line 7"
Example = list[tuple[int, int]]  # tokens, each with its label


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not JSON: {error.msg}: column {error.colno}") from None
    except UnicodeError:
        raise ValueError(f"{place} is not valid utf-8") from None
    except (TemplateError, TypeError) as error:
        raise ValueError(f"{place} does not suit the chat template: {error}") from None
    except ValueError as error:
        raise ValueError(f"{place} {error}") from None


@contextmanager
def exit_if_unusable(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {source}: {getattr(error, 'strerror', None) or error}")


def read_file(path: Path) -> Records:
    """The lines of a JSON-lines file. Any other file is one text."""
    if path.stat().st_size > MAX_DATA_MB * 10**6:
        raise ValueError(f"the file is larger than this example's limit of {MAX_DATA_MB} MB")
    is_json, lines = path.suffix.lower() in (".jsonl", ".json", ".ndjson"), {}
    for number, raw in enumerate(path.read_bytes().splitlines(), 1):
        with at(place := f"line {number}"):
            if (line := raw.decode("utf-8-sig")).strip():
                lines[place] = json.loads(line) if is_json else line
                json.dumps(lines[place], ensure_ascii=False).encode()  # JSON can spell half a character
    if not lines:
        raise ValueError("the file is empty")
    return lines if is_json else {"the file": {"text": "\n".join(lines.values())}}


def read_dataset(name: str, split: str) -> Records:
    import datasets

    is_saved = any((Path(name) / file).exists() for file in ("state.json", "dataset_dict.json"))  # by save_to_disk
    rows = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, split=split)
    if isinstance(rows, dict) and (rows := rows.get(split)) is None:
        raise ValueError(f"it has no split {split!r}")
    if not len(rows):
        raise ValueError("it is empty")
    return {f"row {index}": row for index, row in enumerate(rows)}


def is_chat(records: Records) -> bool:
    """Whether they are conversations, as the first one is, and not texts. Each must be one or the other."""
    first = next(iter(records.values()))
    key, kind = ("messages", list) if isinstance(first, dict) and first.get("messages") is not None else ("text", str)
    for place, record in records.items():
        if not (isinstance(record, dict) and isinstance(record.get(key), kind)):
            raise ValueError(
                f"{place} is not of the form " + (" or ".join(FORMS.values()) if record is first else FORMS[key])
            )
    return key == "messages"


def text_rows(records: Records, tokenizer, length: int) -> tuple[list[dict], list[dict]]:
    """The texts end to end, cut into rows to train on. The last tenth is held out."""
    # split_special_tokens: a "<|endoftext|>" in the user's text stays text.
    documents = tokenizer([r["text"] for r in records.values()], split_special_tokens=True, verbose=False).input_ids
    tokens = [token for document in documents for token in (*document, tokenizer.eos_token_id) if token is not None]
    if len(tokens) < 4:
        raise ValueError("there is too little text to train on some of it and hold out the rest")
    held = min(max(len(tokens) // 10, 2), MAX_HELD_OUT * length)
    return tuple(
        [{"input_ids": row, "labels": row} for row in part.split(length) if len(row) > 1]
        for part in torch.tensor(tokens).split([len(tokens) - held, held])
    )


def chat_rows(records: Records, tokenizer, length: int, packing: bool) -> tuple[list[dict], list[dict], int]:
    """Rows to train on, rows of the last tenth of the conversations, and how many were cut short."""
    chat, conversations, cut = Chat(tokenizer), [], 0
    for place, record in records.items():
        with at(place):
            examples = chat.examples(record)
        cut += any(len(example) > length for example in examples)
        if kept := [e[:length] for e in examples if any(label != IGNORED for _, label in e[1:length])]:
            conversations.append(kept)
    if len(conversations) < 2:
        raise ValueError(f"it needs two conversations whose first answer begins within --seq-length {length}")
    held = min(max(len(conversations) // 10, 1), MAX_HELD_OUT)
    train, held_out = ([e for kept in part for e in kept] for part in (conversations[:-held], conversations[-held:]))
    groups = pack(train, length) if packing else [[example] for example in train]
    return [as_row(group) for group in groups], [as_row([example]) for example in held_out], cut


def pack(examples: list[Example], length: int) -> list[list[Example]]:
    """The longest first, each into the fullest row that has room for it."""
    rows, room = [], []
    for example in sorted(examples, key=len, reverse=True):
        best = bisect_left(room, (len(example), 0))
        free, index = room.pop(best) if best < len(room) else (length, len(rows))
        if index == len(rows):
            rows.append([])
        rows[index].append(example)
        insort(room, (free - len(example), index))
    return rows


def as_row(examples: list[Example]) -> dict:
    """Where the positions start again, the strategy keeps the examples from attending to each other."""
    tokens, labels = torch.tensor([pair for example in examples for pair in example]).T
    positions = torch.cat([torch.arange(len(example)) for example in examples])
    row = {"input_ids": tokens, "labels": labels.masked_fill(positions == 0, IGNORED)}
    return row | {"position_ids": positions} if len(examples) > 1 else row


class Chat:
    """Labels the assistant's turns under any chat template, with or without ``{% generation %}`` marks.

    A turn is what the template adds to the prompt that it would make for that turn, up to the end-of-turn token.
    """

    def __init__(self, tokenizer) -> None:
        if not (tokenizer.chat_template and tokenizer.is_fast):
            raise ValueError("conversations need a fast tokenizer with a chat template, as instruct models have")
        self.tokenizer = tokenizer
        self.special = {index: t.content for index, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.any_special = any_of(self.special.values())
        with at("a plain question and answer"):
            probe = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}])
        # What follows an answer, such as "<|im_end|>\n". Where that has no token to stop at, the model learns EOS.
        self.tail = probe.rpartition("ANSWER")[2]
        found = re.search(any_of(filter(str.strip, tokenizer.get_added_vocab())), self.tail)
        self.stop = found[0] if found else tokenizer.eos_token
        if not self.stop:
            raise ValueError("the chat template ends a turn with no token of its own, and there is no EOS token")
        self.closing = self.tail[: found.end()] if found else self.tail.rstrip() + self.stop

    def render(self, messages: list[dict], **options) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def examples(self, record: dict) -> list[Example]:
        """One, unless the template rewrites earlier turns, as when it drops their reasoning. Then each has its own."""
        messages, tools = self.messages_of(record), record.get("tools")
        texts: list[tuple[str, list[range]]] = []
        for end in (end for end, message in enumerate(messages) if end and message["role"] == "assistant"):
            prompt = self.render(messages[:end], tools=tools, add_generation_prompt=True)
            text = self.render(messages[: end + 1], tools=tools)
            if not text.startswith(prompt):
                raise ValueError(f"has no clear start of message {end + 1}: the chat template prompts for it otherwise")
            calls, rest = messages[end].get("tool_calls"), {k: v for k, v in messages[end].items() if k != "tool_calls"}
            if calls and text == self.render([*messages[:end], rest], tools=tools):
                raise ValueError(f"has tool_calls in message {end + 1}, which this model's chat template leaves out")
            text = text.removesuffix(self.tail) + self.closing if text.endswith(self.tail) else text.rstrip()
            earlier = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
            texts.append((text, [*earlier, range(len(prompt), len(text))]))
        if not texts:
            raise ValueError("has no answer of the assistant to learn from")
        return [self.labelled(*each) for each in texts]

    def messages_of(self, record: dict) -> list[dict]:
        """A special token in a message is mere text. Until ``labelled``, its first character is a private one."""
        messages = []
        for number, given in enumerate(record["messages"], 1):
            message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
            content = message.get("content", "" if "tool_calls" in message else None)
            if not (isinstance(content, str) and isinstance(message.get("role"), str)):
                raise ValueError(f"is not of the form {FORMS['messages']}: message {number} needs both as strings")
            if message["role"] not in ROLES:  # a misspelt assistant would have no loss
                raise ValueError(f"has the role {message['role']!r} in message {number}. Use one of {', '.join(ROLES)}")
            hidden = re.sub(self.any_special, lambda match: hide(match[0][0]) + match[0][1:], content)
            messages.append(message | {"content": hidden})
        return messages

    def labelled(self, text: str, turns: list[range]) -> Example:
        true = re.sub("[\U00100000-\U0010ffff]", lambda match: hide(match[0]), text)
        encoded = self.tokenizer(true, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        example = []
        for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            tokens = [token]
            if token in self.special and text[start:end] != true[start:end]:
                tokens = self.tokenizer.encode(true[start:end], add_special_tokens=False, split_special_tokens=True)
            is_answer = any(turn.start < end and start < turn.stop for turn in turns)
            example += [(each, each if is_answer else IGNORED) for each in tokens]
        return example


def any_of(texts) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def hide(character: str) -> str:
    """To Unicode's last private plane, or back."""
    return chr(ord(character) ^ 0x100000)
