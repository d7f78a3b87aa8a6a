from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_safety.compat.lightning.loop.samplers import can_resume_itself, samplers, shuffle_once


def wrapped(sampler):
    return StatefulDataLoader(range(9), sampler=DistributedSamplerWrapper(sampler, num_replicas=1, rank=0))


def test_torchdatas_hidden_shuffle_gives_way_to_the_seeded_one():
    loader = wrapped(StatefulDataLoader(range(9), shuffle=True).sampler)
    assert not can_resume_itself(loader)
    shuffle_once(loader)
    assert can_resume_itself(loader)
    assert list(loader.sampler) == list(loader.sampler) != sorted(loader.sampler) == list(range(9))


def test_any_other_hidden_sampler_is_found_and_kept():
    loader = wrapped(weighted := WeightedRandomSampler([1] * 9, 9))
    shuffle_once(loader)
    assert weighted in samplers(loader)
    assert not can_resume_itself(loader)
