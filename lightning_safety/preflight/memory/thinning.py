"""Leaving out the layers that are like another, so that a deep model is traced as fast as a shallow one."""

from collections import Counter
from typing import Any

from torch import nn

from lightning_safety.parallel.plan.structure import find_stacks
from lightning_safety.parallel.wrapping import Signature, with_main_output


def thin(model: nn.Module) -> Counter[str]:
    """Keep each stack's first and last block, and one of each kind between. Returns how many each name stands for."""
    counts: Counter[str] = Counter()
    owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for stack in find_stacks(model):
        ends, kept = {next(iter(stack.blocks)), next(reversed(stack.blocks))}, dict[object, str]()
        for name, block in stack.blocks.items():
            unique = name in ends or any(owners[parameter] > 1 for parameter in block.parameters())
            twin = kept.setdefault(name if unique else _kind(block), name)
            counts[twin] += 1
            if twin != name:
                parent, _, child = name.rpartition(".")
                setattr(model.get_submodule(parent), child, Gap(stack.blocks[twin]))
    return counts


class Gap(nn.Module):
    """Holds a block's place, since models look up a layer's type by its index, and hands the hidden states on."""

    def __init__(self, twin: nn.Module) -> None:
        super().__init__()
        vars(self)["twin"] = twin  # not as a child, whose parameters would be this module's too
        self.signature = Signature(twin)
        self.form: tuple[Any, ...] | None = None  # of the twin's output, if that is more than the hidden states
        twin.register_forward_hook(self._note_form)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return with_main_output(self.form, self.signature.first(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if "twin" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.twin, name)

    def _note_form(self, _: nn.Module, __: Any, output: Any) -> None:
        self.form = (None, *output[1:]) if isinstance(output, tuple | list) else None


def _kind(block: nn.Module) -> object:
    """What decides a block's memory. Its numbers are left out: they hold its index, and scales that follow from it."""
    settings = tuple(
        (type(module), name, value if isinstance(value, bool | str) else type(value))
        for module in block.modules()
        for name, value in vars(module).items()
    )
    return settings, tuple(parameter.shape for parameter in block.parameters())
