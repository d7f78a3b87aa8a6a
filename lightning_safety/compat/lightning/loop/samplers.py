"""A loader's samplers, one of which Lightning may have hidden inside its ``DistributedSamplerWrapper``."""

from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from lightning_safety.compat.lightning.namespaces import either

_TORCHDATA_SHUFFLE = "torchdata.stateful_dataloader.sampler.RandomSampler"


def samplers(loader: Any) -> list[Any]:
    return [*_outer_samplers(loader), *(wrapper.dataset._sampler for wrapper in _wrappers(loader))]


def can_resume_itself(loader: Any) -> bool:
    """Whether the loader has a state, and that state is all there is. A hidden sampler's order would be drawn anew."""
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return is_stateful and all(isinstance(wrapper.dataset._sampler, range) for wrapper in _wrappers(loader))


def shuffle_once(loader: Any) -> None:
    """Treat ``shuffle=True`` of torchdata's loader as Lightning treats torch's: its own seeded shuffle is enough."""
    for wrapper in _wrappers(loader):
        hidden = wrapper.dataset._sampler
        is_torchdatas = f"{type(hidden).__module__}.{type(hidden).__name__}" == _TORCHDATA_SHUFFLE
        if wrapper.shuffle and is_torchdatas and not hidden.replacement and len(hidden) == len(hidden.data_source):
            wrapper.dataset._sampler = range(len(hidden))


def _outer_samplers(loader: Any) -> list[Any]:
    found = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return [sampler for sampler in found if sampler is not None]


def _wrappers(loader: Any) -> list[Any]:
    return [sampler for sampler in _outer_samplers(loader) if isinstance(sampler, either(DistributedSamplerWrapper))]
