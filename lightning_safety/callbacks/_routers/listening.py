"""Listening to the routers of an unchanged model, whether it is compiled, recomputed or split."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safety.compat.torch.autograd import in_backward
from lightning_safety.compat.torch.compile import listening
from lightning_safety.compat.transformers.models import find_models, is_model
from lightning_safety.measure.gradients import block_of
from lightning_safety.parallel.plan import traits

_listeners: dict[int, Callable[[Tensor], None]] = {}
_keys = count()


@dataclass(frozen=True, eq=False)
class Router:
    """``module`` is given the choices as ``argument``, or else returns logits of which the ``top_k`` win."""

    block: str
    model: nn.Module | None  # the innermost Hugging Face model around it
    module: nn.Module
    experts: int
    argument: str | None = None
    top_k: int = 0

    def listen(self, listener: Callable[[Tensor], None], undo: ExitStack) -> None:
        """Have ``listener`` called with the choices, tokens x k, in each forward but a recomputation."""
        _listeners[key := next(_keys)] = listener
        undo.callback(_listeners.pop, key)
        # A tensor, since the compiler would make a graph for each number, and so for each block.
        tag = torch.tensor([key], device="cpu")
        if self.argument is not None:
            undo.enter_context(listening(self.module, before=partial(_before_experts, tag, self.argument)))
        else:
            undo.enter_context(listening(self.module, after=partial(_after_router, tag, self.top_k)))


def find_routers(root: nn.Module) -> Iterator[Router]:
    """Those of every model that is trained. A teacher's say nothing about the run."""
    frozen = [model for model in find_models(root) if not any(weight.requires_grad for weight in model.parameters())]
    left_out = {module for model in frozen for module in model.modules()}
    models = {part: model for model in filter(is_model, root.modules()) for part in model.modules()}
    for name, module in root.named_modules():
        if module in left_out:
            continue
        if argument := _choices_argument(module):
            # Under tensor parallelism ``num_experts`` is this rank's share. PEFT's wrappers get the same arguments.
            stacked = [len(weight) for weight in module.parameters(recurse=False) if weight.ndim == 3]
            while name.endswith(".base_layer"):
                name = name.removesuffix(".base_layer")
            experts = max([module.num_experts, *stacked])
            yield Router(block_of(f"{name}."), models.get(module), root.get_submodule(name), experts, argument)
        elif (router := _plain_router(module)) is not None:
            yield Router(
                block_of(f"{name}.router."), models.get(module), router, router.out_features, top_k=module.top_k
            )


def _choices_argument(module: nn.Module) -> str | None:
    """Of stacked experts, which are called with tokens, their experts and the weights of those."""
    if not isinstance(getattr(module, "num_experts", None), int):
        return None
    _, *names = inspect.signature(type(module).forward).parameters
    return names[1] if traits.EXPERTS_ARGUMENTS.fullmatch(" ".join(names)) else None


def _plain_router(module: nn.Module) -> nn.Linear | None:
    """Of a layer that takes the largest logits by itself, as Llama 4's does, and most did before transformers 5."""
    children = dict(module.named_children())
    experts = children.pop(traits.EXPERT_LIST, None)
    if experts is None or not isinstance(getattr(module, "top_k", None), int):
        return None
    own = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if any(map(_choices_argument, experts.modules())) or any(map(traits.ROUTING_BIAS.search, own)):
        return None
    routers = [child for name, child in children.items() if traits.ROUTER.fullmatch(name)]
    return routers[0] if routers and isinstance(routers[0], nn.Linear) else None


def _before_experts(tag: Tensor, argument: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        return _tell(args[1] if len(args) > 1 else kwargs[argument], tag)
    if len(args) > 1:
        return (args[0], _tell_from_graph(args[1], tag), *args[2:]), kwargs
    return args, {**kwargs, argument: _tell_from_graph(kwargs[argument], tag)}


def _after_router(tag: Tensor, top_k: int, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        logits = output[-1] if isinstance(output, tuple) else output
        _tell(logits.detach().topk(top_k).indices, tag)


def _tell(choices: Tensor, tag: Tensor) -> None:
    if not in_backward() and (listener := _listeners.get(tag.tolist()[0])):
        listener(choices)


@torch.library.custom_op("lightning_safety::tell_choices", mutates_args=())
def _tell_from_graph(choices: Tensor, tag: Tensor) -> Tensor:
    """The compiler does not look into an operator, and keeps it since the experts use its result."""
    _tell(choices.clone(), tag)  # the graph may reuse the memory
    return choices.clone(memory_format=torch.contiguous_format)


_tell_from_graph.register_fake(lambda choices, tag: choices.new_empty(choices.shape))
