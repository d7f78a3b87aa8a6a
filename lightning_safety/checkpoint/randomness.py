"""Every source of randomness that a rank's training depends on."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_safety.compat.lightning.loop.samplers import samplers


def random_state(device: torch.device, loaders: Sequence[Any]) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
        "generators": [generator.get_state() for generator in _generators(loaders)],
        "sampler_seeds": [sampler.seed for sampler in _seeded_samplers(loaders)],
        "shuffled": any(sampler.shuffle for sampler in _seeded_samplers(loaders)),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device, loaders: Sequence[Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    for generator, saved in zip(_generators(loaders), state["generators"], strict=False):
        generator.set_state(saved)
    for sampler, seed in zip(_seeded_samplers(loaders), state["sampler_seeds"], strict=False):
        sampler.seed = seed


def was_shuffled_for_ranks(state: dict[str, Any]) -> bool:
    """Whether a ``DistributedSampler`` shuffled the data. Older checkpoints do not say, and Lightning's always does."""
    return state.get("shuffled", bool(state["sampler_seeds"]))


def _generators(loaders: Sequence[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for loader in loaders for owner in (loader, *samplers(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _seeded_samplers(loaders: Sequence[Any]) -> list[DistributedSampler]:
    return [sampler for loader in loaders for sampler in samplers(loader) if isinstance(sampler, DistributedSampler)]
