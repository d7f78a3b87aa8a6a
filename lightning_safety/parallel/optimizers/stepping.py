"""Running an optimizer's own code on plain tensors: this rank's shards, or whole tensors that were gathered.

Each public function takes the place of the body of a ``step``, and gets that body as ``stock``. It calls it on a *view*
of the optimizer, which has the same settings but stand-ins for the weights. Between steps, state that has the shape of
its weight is sharded as the weight is, and the rest, such as Adafactor's factors, is whole on every rank.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_safety.compat import torchao
from lightning_safety.compat.torch.sharding.dtensor import full, local, own_part, spread_like, with_local
from lightning_safety.compat.torch.sharding.gradients import set_searched_weights
from lightning_safety.compat.torch.whole_tensors.gathering import is_ours
from lightning_safety.distributed.seeds import seeded
from lightning_safety.parallel.optimizers.quantized import Quantized, has_whole_blocks

Step = Callable[..., Any]
State = dict[str, Any]


def by_tensor(
    shard_suffices: Callable[[Optimizer, Any], bool], stock: Step, optimizer: Optimizer, closure: Step | None = None
) -> Any:
    """For an optimizer whose update of a tensor depends on that tensor alone. One at most is gathered at a time."""
    if not any(map(is_ours, _weights(optimizer))):
        return stock(optimizer, closure)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    for group in optimizer.param_groups:
        shards = []
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not is_ours(weight) or shard_suffices(optimizer, weight):
                shards.append(weight)
            else:
                _step_whole(stock, optimizer, group, weight)
        if shards:
            _step_shards(stock, optimizer, group, shards)
    return loss


def by_block(stock: Step, optimizer: Optimizer, closure: Step | None = None) -> Any:
    """For torchao's Adam. A tensor is gathered only if its shards would be quantized otherwise than it would."""

    def step(view: Optimizer, *args: Any) -> Any:
        if view is optimizer or not torchao.rounds_at_random(view):
            return stock(view, *args)
        # Replicas must round alike, and the ranks' own random numbers differ.
        first = _weights(view)[0]
        with seeded(int(view.state[first].get("step", 0)), first.device):
            return stock(view)

    return by_tensor(has_whole_blocks, step, optimizer, closure)


def all_at_once(stock: Step, optimizer: Optimizer, closure: Step) -> Any:
    """For L-BFGS, which sees the weights as one vector, and moves them between its calls of the closure."""
    weights = _weights(optimizer)
    if not (sharded := list(filter(is_ours, weights))):
        return stock(optimizer, closure)
    device = torch.device(sharded[0].device_mesh.device_type)
    wholes = [full(weight.detach()).to(device, copy=True) for weight in weights]

    @torch.no_grad()
    def scatter() -> None:
        for weight, whole in zip(weights, wholes, strict=True):
            local(weight).copy_(own_part(whole, weight) if is_ours(weight) else whole)

    def evaluate() -> Tensor:
        scatter()
        loss = torch.as_tensor(closure()).detach().to(device, copy=True)
        for weight, whole in zip(weights, wholes, strict=True):
            whole.grad = None if weight.grad is None else full(weight.grad).to(device).contiguous()
        dist.all_reduce(loss)  # all ranks must take the same turns in the search
        return loss / dist.get_world_size()

    state = apply_to_collection(optimizer.state[weights[0]], Tensor, partial(_gathered, device=device))
    view = _view(optimizer, optimizer.param_groups[0], {whole: {} for whole in wholes} | {wholes[0]: state})
    set_searched_weights(view, wholes)
    loss = stock(view, evaluate)
    scatter()
    optimizer.state[weights[0]] = state
    return loss


def _step_shards(stock: Step, optimizer: Optimizer, group: dict[str, Any], weights: list[Any]) -> None:
    states: dict[Tensor, State] = {}
    for weight in weights:
        part = _stand_in(local(weight), local(weight.grad))
        states[part] = state = dict(optimizer.state[weight])
        for key, value in state.items():
            if isinstance(value, Quantized):
                state[key] = torchao.new_moment(optimizer, key, part, value.own_parts(weight))
            elif is_ours(value):
                state[key] = local(value)
    stock(_view(optimizer, group, states))
    for weight, (part, state) in zip(weights, states.items(), strict=True):
        for key, value in state.items():
            optimizer.state[weight][key] = (
                with_local(weight, value) if is_ours(weight) and _fits(value, part) else value
            )


def _step_whole(stock: Step, optimizer: Optimizer, group: dict[str, Any], weight: Any) -> None:
    """Every rank computes the same update, on its device even under offload, and keeps its own part."""
    whole, state = _stand_in(full(weight.detach()), full(weight.grad)), dict(optimizer.state[weight])
    for key, value in state.items():
        if isinstance(value, Quantized):
            state[key] = torchao.new_moment(optimizer, key, whole, value.whole_parts())
        elif isinstance(value, Tensor):
            state[key] = _gathered(value, whole.device)
    stock(_view(optimizer, group, {whole: state}))
    local(weight).copy_(own_part(whole, weight))
    for key, value in state.items():
        if parts := torchao.parts_of(value):
            optimizer.state[weight][key] = Quantized.of_whole(parts, weight)
        else:
            optimizer.state[weight][key] = spread_like(value, weight, value.dtype) if _fits(value, whole) else value


def _view(optimizer: Optimizer, group: dict[str, Any], states: dict[Tensor, State]) -> Optimizer:
    view = object.__new__(type(optimizer))
    groups = [group | {"params": list(states)}]
    vars(view).update(vars(optimizer), param_groups=groups, state=defaultdict(dict, states))
    return view


def _stand_in(values: Tensor, gradient: Tensor) -> Tensor:
    stand_in = values.detach()
    stand_in.grad = gradient
    return stand_in


def _gathered(value: Tensor, device: torch.device) -> Tensor:
    """A single number, such as the count of steps, stays where the optimizer has put it."""
    return full(value).to(device) if value.ndim else full(value)


def _fits(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == weight.shape


def _weights(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
