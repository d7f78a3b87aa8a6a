from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_safety.compat.torch.sharding import gradients
from tests.support import ranks


def test_only_fused_optimizers_unscale_in_their_step():
    parameters = [torch.nn.Parameter(torch.ones(1))]
    optimizers = [torch.optim.AdamW(parameters, fused=fused) for fused in (True, False)]
    assert [gradients.unscales_in_step(optimizer) for optimizer in optimizers] == [True, False]


def look_into_fsdp():
    dist.init_process_group("gloo")
    seen = []
    for keeps in (True, False):
        model = FullyShardedDataParallel(torch.nn.Linear(4, 3), device_id=torch.device("cpu"), use_orig_params=keeps)
        counts, shapes = gradients.flat_shard_counts(model), gradients.unflattened_shapes(model)
        seen.append(
            {gradients.unwrapped_name(n): (counts[p], shapes and shapes[p]) for n, p in model.named_parameters()}
        )
    return seen


def test_the_first_fsdps_names_shards_and_shapes_are_found():
    assert ranks.run(2, look_into_fsdp)[1] == [{"weight": (2, (3, 4)), "bias": (2, (3,))}, {"_flat_param": (2, None)}]


def test_fused_groups_are_split_by_mesh_for_the_step_alone(monkeypatch):
    monkeypatch.setattr(gradients, "_TAKES_SEVERAL_MESHES", False)
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    weights[1].device_mesh = "another"
    groups = [{"params": weights, "fused": True, "lr": 2}, {"params": weights, "fused": None, "lr": 3}]
    optimizer = SimpleNamespace(param_groups=groups)
    with gradients.one_mesh_per_group(optimizer):
        assert [(len(group["params"]), group["lr"]) for group in optimizer.param_groups] == [(2, 2), (1, 2), (3, 3)]
    assert optimizer.param_groups is groups
