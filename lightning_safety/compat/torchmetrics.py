"""torchmetrics gathers a list state item by item, which hangs or fails where the ranks' lists differ in length."""

import io
from functools import cache, wraps
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors


@cache
def sync_uneven_lists() -> None:
    """From now on, such lists travel whole. Lists of equal lengths still take torchmetrics' own way."""
    stock = Metric._sync_dist

    @wraps(stock)
    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        group, reductions = process_group or metric.process_group, metric._reductions
        # A metric that is no part of the module was never moved to the GPU, though its lists hold tensors from there.
        is_nccl = dist.is_initialized() and dist.get_backend(group) == "nccl"
        device = torch.device("cuda") if is_nccl else metric.device

        def gather(own: Tensor) -> list[Tensor]:
            return dist_sync_fn(own.to(device), group=group)

        lists = {name: state for name in reductions if isinstance(state := getattr(metric, name), list)}
        lengths = gather(torch.tensor(list(map(len, lists.values())))) if lists else []
        if all(torch.equal(theirs, lengths[0]) for theirs in lengths):
            return stock(metric, dist_sync_fn, process_group)
        everyone = [_unpack(packed, device) for packed in gather(_pack(lists))]
        metric._reductions = {name: reduce for name, reduce in reductions.items() if name not in lists}
        try:
            stock(metric, dist_sync_fn, process_group)
        finally:
            metric._reductions = reductions
        for name in lists:
            joined = list(chain.from_iterable(theirs[name] for theirs in everyone))
            reduce: Any = reductions[name]
            setattr(metric, name, reduce(joined) if reduce and joined else joined)
        return None

    Metric._sync_dist = sync  # type: ignore[method-assign, assignment]


def _pack(value: object) -> Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _unpack(packed: Tensor, device: torch.device) -> Any:
    return torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), map_location=device, weights_only=True)
