"""torchao's float8 product, which it offers only inside a layer of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

Product = Callable[[Tensor, Tensor], Tensor]


@cache
def float8_product(recipe: str, emulate: bool) -> Product:
    """A differentiable product of two matrices. The first may have any number of rows from 1 up."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

    # The weight's gradient sums over the tokens, which the kernels take only in multiples of 16.
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, pad_inner_dim=True)
    # Converting a layer derives the kernels' settings, and puts torchao's fixes into the compiler.
    layer = convert_to_float8_training(nn.Linear(16, 16, device="meta"), config=config)
    return partial(_apply, matmul_with_hp_or_float8_args, layer.linear_mm_config, config)


def _apply(function: Any, kernels: Any, config: Any, left: Tensor, right: Tensor) -> Tensor:
    return function.apply(left, right, kernels, config)
