"""Tiny Hugging Face models and batches. Nothing is downloaded."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 96
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "max_position_embeddings": 64,
    "sliding_window": 6,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def config(family="llama", **changes):
    """A family's config at toy size, without dropout unless ``changes`` asks for it."""
    stock = AutoConfig.for_model(family)
    known = stock.to_dict()
    settings = {name: 0.0 for name, value in known.items() if "drop" in name and isinstance(value, float)}
    for name, value in SMALL.items():
        if (own_name := stock.attribute_map.get(name, name)) in known:
            settings[own_name] = value
    return AutoConfig.for_model(family, **(settings | changes))


def model(family="llama", *, seed=0, auto=AutoModelForCausalLM, **changes):
    """The same weights for the same seed. No norm is all ones and no bias all zeros, which would hide mistakes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        built = auto.from_config(config(family, **changes)).float().train()
        for vector in (parameter for parameter in built.parameters() if parameter.ndim == 1):
            vector.data += torch.randn_like(vector) / 10
    return built


def rows(count=4, length=14, kind="right", seed=0):
    """Rows with differing numbers of labels. ``kind`` is ``right`` or ``left`` padding, ``packed`` or ``full``."""
    generator = torch.Generator().manual_seed(seed)
    return [_row(length, kind, generator) for _ in range(count)]


def unpacked(rows):
    """Packed rows as one padded row for each document, which no release of transformers lets see another."""
    if not all(isinstance(row, dict) and row.keys() == {"input_ids", "position_ids", "labels"} for row in rows):
        return rows
    documents = []
    for row in rows:
        places, numbers = torch.arange(len(row["labels"])), (row["position_ids"] == 0).cumsum(0)
        for own in (numbers == number for number in numbers.unique()):
            real, first = places < own.sum(), int(own.nonzero()[0])
            tokens, labels = row["input_ids"].roll(-first) * real, row["labels"].roll(-first).masked_fill(~real, -100)
            documents.append({"input_ids": tokens, "attention_mask": real.long(), "labels": labels})
    return documents


def _row(length, kind, generator):
    tokens, places = torch.randint(3, VOCABULARY, (length,), generator=generator), torch.arange(length)
    cut = int(torch.randint(3, length, (), generator=generator))
    if kind == "full":
        return {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "packed":
        positions = torch.where(places < cut, places, places - cut)
        return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    start = 0 if kind == "right" else length - cut
    real = (places >= start) & (places < start + cut)
    labels = tokens.masked_fill(~real | (places == start), -100)
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}
