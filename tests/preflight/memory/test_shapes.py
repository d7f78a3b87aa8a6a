import torch

from lightning_safety.preflight.memory.shapes import Shapes

aten = torch.ops.aten


def test_a_remembered_result_is_not_taken_for_that_on_another_device():
    shapes = Shapes()
    for device in map(torch.device, ["meta", "cpu"]):
        weight = shapes(aten.empty.memory_format, ([3, 5],), {"device": device})
        assert shapes(aten.t.default, (weight,), {}).device == device
