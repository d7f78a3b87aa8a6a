"""Operators on a weight that is cut twice along its rows, against the same on the whole weight."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

from tests.support import parity, ranks
from tests.support.layouts import TP

EXPRESSIONS = """
p.T
p.permute(1, 0)
p.unsqueeze(0)
p.flatten()
p.reshape(-1, 4)
p.cos()
p.expand(2, -1, -1)
p.norm(dim=1)
p * p.sum(1, keepdim=True)
p.cos() + p.sin()
p @ p.T
p.cos() * replicated
torch._foreach_abs([p])[0]
""".strip().splitlines()


def compare():
    weight = parity.assert_parity(TP | {"verify": False}).model.model.layers[0].self_attn.q_proj.weight.detach()
    whole = weight.full_tensor()
    replicated = DTensor.from_local(whole, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim)
    for expression in EXPRESSIONS:
        got = eval(expression, {"torch": torch, "p": weight, "replicated": replicated}).full_tensor()
        expected = eval(expression, {"torch": torch, "p": whole, "replicated": whole})
        torch.testing.assert_close(got, expected, msg=expression)


@pytest.mark.slow
def test_a_result_is_gathered_with_its_rows_in_order():
    ranks.run(4, compare)
