"""The backend, and collectives on tensors that lie on the host."""

import pytest
import torch

from lightning_safety.strategies.collectives import choose_backend
from tests.support import lines, ranks


@pytest.mark.parametrize(
    ("given", "device", "cpu_offload", "backends"),
    [
        (None, "cuda", True, {"cuda": "nccl", "cpu": "gloo"}),
        ("nccl", "cuda", True, {"cuda": "nccl", "cpu": "gloo"}),
        (None, "cuda", False, {"cuda": "nccl"}),
        ("gloo", "cuda", True, {"cuda": "gloo", "cpu": "gloo"}),
        (None, "cpu", True, {"cuda": "gloo", "cpu": "gloo"}),
    ],
)
def test_offloaded_shards_get_a_backend_for_the_host(given, device, cpu_offload, backends):
    config = torch.distributed.BackendConfig(choose_backend(given, torch.device(device), cpu_offload))
    assert {kind: name for kind, name in config.get_device_backend_map().items() if kind in ("cuda", "cpu")} == backends


def use_offloaded_shards():
    """Without a GPU, "cpu:gloo" is the nearest to the pair: a backend that is named by device."""
    options = {"cpu_offload": True, "process_group_backend": None if ranks.ON_GPU else "cpu:gloo"}
    module, trainer = lines.Line(), lines.trainer(options)
    trainer.validate(module, lines.own_rows(), verbose=False)
    trainer.strategy.barrier()
    assert torch.equal(module.model.weight.full_tensor(), lines.line().weight)
    assert trainer.strategy.reduce(torch.tensor(1.0 + lines.rank())) == 1.5
    assert trainer.strategy.reduce(torch.tensor(1 + 2 * lines.rank())) == 2
    assert trainer.strategy.broadcast(lines.rank(), src=1) == 1


def test_offloaded_shards_and_other_host_tensors_can_be_sent():
    ranks.run(2, use_offloaded_shards)
