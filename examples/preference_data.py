"""Pairs of a chosen and a rejected answer, and the flags, that reward_model.py and dpo.py share."""

import argparse
from pathlib import Path

import finetune_data as data
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

KEYS = ("prompt", "chosen", "rejected")


def parse_arguments(description: str, folder: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hugging Face hub, or a folder")
    add("--data", type=Path, default=Path(__file__).with_name("station_pairs.jsonl"), help=f"JSON lines with {KEYS}")
    add("--devices", type=int, default=torch.cuda.device_count() or 2)
    add("--batch-size", type=int, default=2, help="pairs per rank")
    add("--max-steps", type=int, default=10)
    add("--lr", type=float, default=1e-5)
    add("--out", type=Path, default=Path(folder), help="for the model and its tokenizer")
    return parser.parse_args()


def loaders(args: argparse.Namespace, tokenizer) -> tuple[DataLoader, DataLoader]:
    """To train on, and of the last tenth. A batch has its chosen answers first, and then the rejected ones."""

    def collate(pairs: list[list[dict]]) -> dict:
        rows = [pair[side] for side in (0, 1) for pair in pairs]
        return {
            "input_ids": pad_sequence([row["input_ids"] for row in rows], True, padding_token(tokenizer)),
            "attention_mask": pad_sequence([torch.ones_like(row["input_ids"]) for row in rows], True),
            "labels": pad_sequence([row["labels"] for row in rows], True, data.IGNORED),
        }

    with data.exit_if_unusable(f"--data {str(args.data)!r}"):
        chat, pairs = data.Chat(tokenizer), []
        for place, record in data.read_file(args.data).items():
            with data.at(place):
                pairs.append(as_pair(record, chat))
        if len(pairs) < 2:
            raise ValueError("it needs two pairs, one to train on and one to hold out")
    held = max(len(pairs) // 10, 1)
    return (
        DataLoader(pairs[:-held], args.batch_size, shuffle=True, collate_fn=collate),
        DataLoader(pairs[-held:], args.batch_size, collate_fn=collate),
    )


def as_pair(record: dict, chat: data.Chat) -> list[dict]:
    if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in KEYS):
        raise ValueError('is not of the form {"prompt": "...", "chosen": "...", "rejected": "..."}')
    question = {"role": "user", "content": record["prompt"]}
    answers = ({"role": "assistant", "content": record[side]} for side in ("chosen", "rejected"))
    return [data.as_row(chat.examples({"messages": [question, answer]})) for answer in answers]


def padding_token(tokenizer) -> int:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
