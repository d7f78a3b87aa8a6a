"""``float8``: the planned linear layers multiply in float8, forward and backward, by torchao's code.

A layer becomes an instance of a subclass with another forward, so it keeps its hooks and its parameters. Its weight is
gathered as any other and cast for each product, with scales from what this rank holds. No state is kept.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_safety.compat.float8 import float8_product
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.block import BlockPlan
from lightning_safety.parallel.plan.linear import LINEAR_KINDS, LinearKind, base_layer, linear_kind


def check_float8(mesh: Mesh, options: Options) -> None:
    """Multiply a trifle, and refuse on every rank if any cannot."""

    def refusal(error: Exception) -> ValueError:
        option, reason = f"float8={options.float8!r}", str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, ImportError):
            return ValueError(f"{option} needs torchao ({reason}). Run `pip install torchao`, or train without float8.")
        return ValueError(
            f"{option} cannot work on {mesh.device}: {reason}. It needs a GPU with float8 arithmetic, such as an "
            "H100, an L40S or a B200, and a torchao that was made for this torch. Or train without float8."
        )

    with mesh.hosts.fail_together(refusal), torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(32, 32, dtype=options.compute_dtype, device=mesh.device, requires_grad=True)
        float8_product(options.float8_recipe, mesh.device.type == "cpu")(ones, ones.t()).sum().backward()


def convert_to_float8(plan: BlockPlan, options: Options) -> None:
    for path in plan.float8:
        layer = base_layer(plan.block.get_submodule(path))
        layer.__class__ = _float8_class(layer.__class__, linear_kind(layer), options.float8_recipe)


@cache
def _float8_class(base: type, kind: LinearKind, recipe: str) -> type:
    """The forward belongs to a class, since the compiler makes a graph for each block whose layers have their own."""
    native, emulated = float8_product(recipe, emulate=False), float8_product(recipe, emulate=True)

    def forward(self: Any, input: Tensor) -> Tensor:
        device = "cpu" if input.is_cpu else "cuda"
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        tokens, weight = input.reshape(-1, input.shape[-1]).to(dtype), self.weight.to(dtype)
        # An expert may get no token, and so have nothing to take a scale from.
        product = torch.mm if tokens.numel() == 0 else emulated if device == "cpu" else native
        output = product(tokens, weight if kind.output_dim else weight.t())
        # torchao returns a view, which the model could not change in place. The compiler drops the copy.
        output = output.clone() if self.bias is None else output + self.bias.to(dtype)
        return output.view(*input.shape[:-1], output.shape[-1])

    converted = type(f"Float8{base.__name__}", (base,), {"forward": forward})
    LINEAR_KINDS[converted] = kind
    return converted
