"""A rank reads only its own region of a stored weight, however transformers puts that weight together."""

import pytest
import torch
from torch.utils.data import default_collate

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf import pretrained
from lightning_safety.compat.torch.regions import RegionTracer
from tests.parallel.test_four_bit import needs_stacks
from tests.support import models, parity, qlora, ranks

CONVERSIONS = {
    "stack and join": lambda a, b, c, d: torch.cat([torch.stack([a, b]), torch.stack([c, d])], 1),
    "transpose": lambda a, b, c, d: torch.stack([a, b, c, d], -1).transpose(0, 2).contiguous(),
    "chunk": lambda a, b, c, d: torch.stack([a, b, c, d]).chunk(2, 2)[1].contiguous(),
}


@pytest.mark.parametrize("region", [(), (slice(1, 2),), (slice(None), slice(3, 7), slice(1, 3)), (slice(2, 2),)])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_region_is_read_from_its_own_elements_alone(name, region):
    stored, counts = torch.randn(4, 6, 8), []

    def reader(tensor):
        return lambda region=(): counts.append(tensor[region].numel()) or tensor[region]

    with RegionTracer() as tracer:
        meta = CONVERSIONS[name](*(tracer.follow(torch.empty(6, 8, device="meta"), reader(part)) for part in stored))
    expected = CONVERSIONS[name](*stored)[region]
    assert tracer.read_of(meta)(region).equal(expected)
    assert sum(counts) == expected.numel()


def test_any_other_operator_is_not_followed():
    with RegionTracer() as tracer:
        meta = tracer.follow(torch.empty(6, 8, device="meta"), lambda region=(): torch.ones(6, 8)[region])
        results = meta * 2, meta.view(8, 6), meta.clone().add_(1)
    assert [tracer.read_of(result) for result in results] == [None] * 3


def share_read(folders):
    read, counts, shares = pretrained._read, [], []

    def counting(file, key, region=()):
        values = read(file, key, region)
        counts.append(values.numel() * (".experts." in key))
        return values

    pretrained._read = counting
    for folder, options in folders:
        counts.clear()
        module = qlora.Task(lambda: qlora.adapted(from_pretrained(folder, **options)))  # noqa: B023
        parity.trainer({"exclude_frozen_parameters": False}).fit(
            module, parity.loader([default_collate(models.rows(2))])
        )
        stacks = {name: w for name, w in qlora.adapted(models.model("mixtral")).named_parameters() if w.ndim == 3}
        shares.append(sum(counts) / sum(stack.numel() for stack in stacks.values()))
        if not options:
            assert all(qlora.whole(module.model.get_parameter(name)).equal(stack) for name, stack in stacks.items())
    return shares


@needs_stacks
def test_no_rank_reads_more_than_its_share_of_the_experts(tmp_path):
    models.model("mixtral").save_pretrained(apart := tmp_path / "apart")
    models.model("mixtral").save_pretrained(stacked := tmp_path / "stacked", save_original_format=False)
    cases = [(apart, {"quantization_config": qlora.four_bit()}), (apart, {}), (stacked, {})]
    assert ranks.run(2, share_read, cases) == [[0.5] * 3] * 2
