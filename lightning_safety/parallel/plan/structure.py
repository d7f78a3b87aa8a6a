"""Finding the blocks that are sharded one by one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_safety.compat.transformers.models import find_models, is_block, is_model
from lightning_safety.parallel.plan import traits

Wrap = Sequence[type[nn.Module] | str] | None
_LISTS = (nn.ModuleList, nn.Sequential)


@dataclass(frozen=True, eq=False)
class Stack:
    """Blocks that share a parent, such as a model's decoder layers."""

    blocks: dict[str, nn.Module]  # by their full names
    owner: nn.Module  # calls the blocks
    base: Any = None  # the innermost Hugging Face model around them, if any
    model: Any = None  # the outermost

    @property
    def title(self) -> str:
        return type(self.owner if self.model is None else self.model).__name__

    @property
    def drops_layers(self) -> bool:
        return any(
            getattr(holder, traits.LAYER_DROP, 0) for holder in (self.owner, getattr(self.owner, "config", None))
        )

    @property
    def runs_as_one(self) -> bool:
        """Whether a rank that runs the first block is sure to run all of them, in order."""
        return self.model is not None and len(set(map(type, self.blocks.values()))) == 1 and not self.drops_layers

    def asks_to_recompute(self, block: nn.Module) -> bool:
        """Whether the model's own gradient checkpointing is on."""
        switch = block if hasattr(block, "gradient_checkpointing") else self.owner
        return self.model is not None and getattr(switch, "gradient_checkpointing", False)


def find_stacks(module: nn.Module, wrap: Wrap = None) -> list[Stack]:
    """The outermost blocks: those of the classes in ``wrap``, or else the ones that look like layers."""
    stacks = list(_walk(module, "", module, (), wrap, set()))
    if wrap and not stacks:
        names = ", ".join(kind if isinstance(kind, str) else kind.__name__ for kind in wrap)
        raise ValueError(f"wrap names {names}, but the module has no such submodule with parameters.")
    return stacks


def shared_parameters(module: nn.Module, stacks: Sequence[Stack]) -> set[nn.Parameter]:
    """The parameters that a block has in common with anything outside it."""
    everywhere = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    shared = set()
    for block in (block for stack in stacks for block in stack.blocks.values()):
        aliases = sum(other is block for _, other in module.named_modules(remove_duplicate=False))
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        shared |= {parameter for parameter, count in inside.items() if count * aliases < everywhere[parameter]}
    return shared


def _walk(
    module: nn.Module, prefix: str, owner: nn.Module, models: tuple[Any, ...], wrap: Wrap, seen: set[nn.Module]
) -> Iterator[Stack]:
    models = (*models, module) if is_model(module) else models
    owner = module if has_forward(module) else owner
    children = {prefix + name: child for name, child in module.named_children() if child not in seen}
    seen.update(children.values())
    blocks = {name: child for name, child in children.items() if _is_block(child, module, models, wrap)}
    if blocks:
        yield Stack(blocks, owner, *((models[-1], models[0]) if models else ()))
    for name, child in children.items():
        if name not in blocks:
            yield from _walk(child, f"{name}.", owner, models, wrap, seen)


def _is_block(module: nn.Module, parent: nn.Module, models: tuple[Any, ...], wrap: Wrap) -> bool:
    if not has_forward(module) or next(module.parameters(), None) is None:
        return False
    if wrap is not None:
        return any(
            type(module).__name__ == kind if isinstance(kind, str) else isinstance(module, kind) for kind in wrap
        )
    if not isinstance(parent, _LISTS) or find_models(module):
        return False
    if any(is_block(module, model) for model in models):
        return True
    # A bare Linear in a list may be used through its weight alone, which would go around FSDP's hooks.
    composite = next(module.children(), None) is not None
    return composite and sum(type(sibling) is type(module) for sibling in parent) > 1


def has_forward(module: nn.Module) -> bool:
    """False for mere containers."""
    return type(module).forward is not nn.Module.forward
