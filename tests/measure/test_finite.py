import math

import torch

from lightning_safety.measure.finite import find_non_finite

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2, torch.complex64)


def test_nan_and_infinity_are_told_apart_in_every_dtype_and_in_order():
    rows = {"finite": [1, -2], "NaN": [math.inf, math.nan], "infinity": [1, -math.inf]}
    tensors = {(kind, dtype): torch.tensor(row).to(dtype) for dtype in DTYPES for kind, row in rows.items()}
    tensors["NaN", "sparse"] = torch.tensor(rows["NaN"]).to_sparse()
    assert list(find_non_finite(tensors).items()) == [(key, key[0]) for key in tensors if key[0] != "finite"]


def test_large_numbers_and_what_holds_no_numbers_are_finite():
    large = [torch.full((4,), torch.finfo(dtype).max, dtype=dtype) for dtype in DTYPES[:4]]
    others = [torch.empty(0), torch.empty(2, device="meta"), torch.arange(2), None, "text"]
    assert find_non_finite(dict(enumerate(large + others))) == {}


def test_the_host_reads_the_device_once(monkeypatch):
    reads = []
    for name in ("tolist", "item", "__bool__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(read) or read(tensor))
    assert find_non_finite({index: torch.ones(3) / index for index in range(20)}) == {0: "infinity"}
    assert len(reads) == 1
