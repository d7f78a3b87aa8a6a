from types import SimpleNamespace

import torch

from lightning_safety.compat import torch_optimizers


def test_fused_groups_are_split_by_mesh_for_the_step_alone(monkeypatch):
    monkeypatch.setattr(torch_optimizers, "_TAKES_SEVERAL_MESHES", False)
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    weights[1].device_mesh = "another"
    groups = [{"params": weights, "fused": True, "lr": 2}, {"params": weights, "fused": None, "lr": 3}]
    optimizer = SimpleNamespace(param_groups=groups)
    with torch_optimizers.one_mesh_per_group(optimizer):
        assert [(len(group["params"]), group["lr"]) for group in optimizer.param_groups] == [(2, 2), (1, 2), (3, 3)]
    assert optimizer.param_groups is groups
