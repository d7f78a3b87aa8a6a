"""What the hooks of the module and of the callbacks may do between two messages, as far as their code shows."""

from collections.abc import Iterator
from inspect import unwrap
from types import CodeType, FunctionType

from lightning.pytorch import Trainer

_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_safety")


def runs_code_before_backward(trainer: Trainer) -> bool:
    """Whether any of the user's code comes between the weighting of a loss and its backward."""
    methods = [owner.on_before_backward for owner in _owners(trainer)]
    return any(map(_is_the_users, [*methods, trainer.strategy.backward, trainer.strategy.pre_backward]))


def runs_code_before_clipping(trainer: Trainer) -> bool:
    """Whether any of the user's code comes between the first ``on_before_optimizer_step`` and the clipping."""
    module, methods = trainer.lightning_module, [owner.on_before_optimizer_step for owner in _owners(trainer)]
    return any(map(_is_the_users, [*methods, module.configure_gradient_clipping, module.clip_gradients]))


def may_set_should_stop(trainer: Trainer) -> bool:
    """Whether any of the user's methods names it. Lightning's own callbacks set it on all ranks at once."""
    holders = [holder for owner in _owners(trainer) for holder in (owner, *type(owner).__mro__)]
    functions = [unwrap(value) for holder in holders for value in vars(holder).values() if type(value) is FunctionType]
    codes = [function.__code__ for function in functions if type(function) is FunctionType and _is_the_users(function)]
    return any("should_stop" in _names(code) for code in codes)


def _owners(trainer: Trainer) -> list:
    return [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]


def _is_the_users(function: object) -> bool:
    """Whether it, or any function that it wraps, was written elsewhere. A wrapper copies ``__module__``."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES or (hasattr(function, "__wrapped__") and _is_the_users(function.__wrapped__))


def _names(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else [constant]
