import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_safety.compat import torch_gradients
from tests.support import ranks


def test_only_fused_optimizers_unscale_in_their_step():
    parameters = [torch.nn.Parameter(torch.ones(1))]
    optimizers = [torch.optim.AdamW(parameters, fused=fused) for fused in (True, False)]
    assert [torch_gradients.unscales_in_step(optimizer) for optimizer in optimizers] == [True, False]


def look_into_fsdp():
    dist.init_process_group("gloo")
    seen = []
    for keeps in (True, False):
        model = FullyShardedDataParallel(torch.nn.Linear(4, 3), device_id=torch.device("cpu"), use_orig_params=keeps)
        counts, shapes = torch_gradients.flat_shard_counts(model), torch_gradients.unflattened_shapes(model)
        seen.append(
            {torch_gradients.unwrapped_name(n): (counts[p], shapes and shapes[p]) for n, p in model.named_parameters()}
        )
    return seen


def test_the_first_fsdps_names_shards_and_shapes_are_found():
    assert ranks.run(2, look_into_fsdp)[1] == [{"weight": (2, (3, 4)), "bias": (2, (3,))}, {"_flat_param": (2, None)}]
