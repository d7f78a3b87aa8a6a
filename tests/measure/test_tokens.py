from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from transformers import BatchEncoding

from lightning_safety.measure.tokens import count_samples, find_rows

IDS = torch.tensor([[5, 0, 7, 8], [5, 6, 0, 0], [5, 0, 0, 0]])
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
LABELS = IDS.masked_fill(MASK == 0, -100)
RECORD = {"input_ids": IDS, "attention_mask": MASK}


@dataclass
class Record:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


CASES = {
    "mask": (RECORD, None, 7, 3),
    "boolean mask": (RECORD | {"attention_mask": MASK.bool()}, None, 7, 3),
    "mask that numbers the documents": (RECORD | {"attention_mask": MASK * 2}, None, 7, 3),
    "a tokenizer's output": (BatchEncoding(RECORD), None, 7, 3),
    "dataclass": (Record(IDS, MASK), None, 7, 3),
    "named tuple": (namedtuple("Named", RECORD)(**RECORD), None, 7, 3),
    "beside other things": (({"id": torch.zeros(9)}, RECORD, ["a"]), None, 7, 3),
    "two loaders": ({"news": RECORD, "code": RECORD}, None, 14, 6),
    "pairs": ({f"{side}_{key}": v for side in ("chosen", "rejected") for key, v in RECORD.items()}, None, 14, 3),
    "one row": ({"input_ids": IDS[1], "attention_mask": MASK[1]}, None, 2, 1),
    "pad token": ({"input_ids": IDS}, 0, 7, 3),
    "pad token with a label": ({"input_ids": IDS, "labels": IDS}, 0, 12, 3),
    "unnamed pad token": ({"tokens": IDS, "labels": LABELS}, None, 7, 3),
    "shifted labels": ({"input_ids": IDS[:1], "labels": torch.tensor([[0, 7, 8, -100]])}, None, 4, 1),
    "square mask": ({"input_ids": IDS, "attention_mask": torch.ones(3, 1, 4, 4)}, 0, 7, 3),
    "ids and mask": ((IDS, MASK, LABELS), None, 7, 3),
    "ids and targets": ([IDS, IDS], None, 12, 3),
    "ids and a mask on the left": ((IDS.flip(-1), MASK.flip(-1)), None, 7, 3),
    "ids and binary targets": ((IDS, torch.tensor([[0, 0, 1, 0]] * 3)), None, 12, 3),
    "ids and the answers' places": ((IDS, torch.tensor([[0, 0, 1, 1]] * 3)), None, 12, 3),
    "ids and three more": ([IDS, MASK, MASK, LABELS], None, 7, 3),
    "a list of images, and targets": (([torch.zeros(3, 5, 5)] * 8, [{"boxes": torch.zeros(3, 4)}] * 8), None, None, 8),
    "two views of each image": (([torch.zeros(8, 3, 5, 5)] * 2, torch.zeros(8)), None, None, 8),
    "images or views": ([torch.zeros(3, 5, 5)] * 8, None, None, None),
    "images or views, by name": ({"images": [torch.zeros(3, 5, 5)] * 2}, None, None, None),
    "inputs and like targets": ([torch.zeros(8, 4)] * 2, None, None, 8),
    "ids alone": (IDS, None, 12, 3),
    "images": ((torch.zeros(5, 3, 8, 8), torch.zeros(5, dtype=torch.int64)), None, None, 5),
    "texts": ({"text": ["a", "b"]}, None, None, 2),
    "nothing to count": ({"graph": object()}, None, None, None),
    "empty": ([], None, None, None),
}


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_samples_are_found_without_help(name):
    batch, pad_token_id, tokens, samples = CASES[name]
    found = find_rows(batch, pad_token_id)
    assert (sum(int(rows.real.sum()) for rows in found) if found else None) == tokens
    assert count_samples(batch) == samples
