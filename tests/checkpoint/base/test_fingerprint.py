import itertools

import pytest
import torch

from lightning_safety.checkpoint.base import fingerprint
from lightning_safety.checkpoint.base.fingerprint import fingerprints, share_of


def of_parts(tensor, regions):
    shares = [share_of(tensor[region], region) for region in regions]
    return fingerprints({"": tensor.numel()}, lambda _: tuple(map(sum, zip(*shares, strict=True))))[""]


def of_whole(tensor):
    return of_parts(tensor, [(slice(None),) * tensor.ndim])


@pytest.mark.parametrize("shape", [(7,), (5, 6), (3, 5, 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.uint8])
def test_every_way_to_shard_and_replicate_gives_the_same_fingerprint(shape, dtype, monkeypatch):
    tensor = (torch.rand(shape) * 200).to(dtype)
    whole = of_whole(tensor)
    monkeypatch.setattr(fingerprint, "_CPU_CHUNK", 4)
    boxes = list(itertools.product(*([slice(0, 2), slice(2, size), slice(size, size)] for size in shape)))
    assert whole == of_parts(tensor, boxes) == of_parts(tensor, boxes * 3)
    assert whole != of_parts(tensor, boxes[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_signs_order_and_single_bits_count(dtype):
    tensor = torch.randn(6, 6).to(dtype)
    nudged = tensor.clone()
    nudged[3, 4] = nudged[3, 4].nextafter(torch.tensor(9.0, dtype=dtype))
    variants = [tensor, -tensor, tensor.T, tensor.flip(0), tensor.flip(1), nudged]
    assert len(set(map(of_whole, variants))) == len(variants)


def test_the_fingerprint_is_the_sum_that_stored_checkpoints_rely_on():
    def factor(index, dim):
        mixed = index + (dim << 40)
        for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed = (mixed * multiplier + 2**63) % 2**64 - 2**63
            mixed ^= mixed >> 31
        return mixed | 1

    tensor = torch.randn(3, 4)
    bits = tensor.view(torch.int32).tolist()
    expected = sum(bits[row][column] * factor(row, 2) * factor(column, 1) for row in range(3) for column in range(4))
    assert of_whole(tensor) == f"{expected % 2**64:016x}"
