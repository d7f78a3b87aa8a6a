"""torchmetrics gathers a list state item by item, which hangs or fails where the ranks' lists differ in length."""

import io
from functools import cache, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors


@cache
def sync_uneven_lists() -> None:
    """From now on, such lists travel whole. Lists of equal lengths still take torchmetrics' own way."""
    stock = Metric._sync_dist

    @wraps(stock)
    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        def gather(own: Tensor) -> list[Tensor]:
            return dist_sync_fn(own.to(metric.device), group=process_group or metric.process_group)

        lists = {name: state for name in metric._reductions if isinstance(state := getattr(metric, name), list)}
        lengths = gather(torch.tensor(list(map(len, lists.values())))) if lists else []
        if all(torch.equal(theirs, lengths[0]) for theirs in lengths):
            return stock(metric, dist_sync_fn, process_group)
        everyone = [_unpack(packed, metric.device) for packed in gather(_pack(lists))]
        for name in lists:
            setattr(metric, name, [])
        stock(metric, dist_sync_fn, process_group)
        for name in lists:
            joined = list(chain.from_iterable(theirs[name] for theirs in everyone))
            reduce: Any = metric._reductions[name]
            setattr(metric, name, reduce(joined) if reduce and joined else joined)
        return None

    Metric._sync_dist = sync  # type: ignore[method-assign, assignment]


def _pack(value: object) -> Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _unpack(packed: Tensor, device: torch.device) -> Any:
    return torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), map_location=device, weights_only=True)
