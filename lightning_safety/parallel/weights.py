"""Getting the weights ready to be sharded: the right dtype, the right device, and rank 0's values."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_safety.compat.transformers_models import is_quantized
from lightning_safety.control.channel import name_ranks
from lightning_safety.control.mesh import Mesh
from lightning_safety.control.roll_call import Place, Report, as_bytes, checksum, roll_call
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.structure import find_models
from lightning_safety.parallel.wrapping import Forward, around, standing_in

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_weights(module: nn.Module, mesh: Mesh) -> None:
    """Refuse weights that cannot be sharded, and modules that differ between the ranks."""
    quantized = [type(model).__name__ for model in find_models(module) if is_quantized(model)]
    for name, parameter in module.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"{name} is already sharded. This strategy shards the module itself: leave out your own calls of "
                "fully_shard and parallelize_module."
            )
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run a lazy module once before the Trainer gets it.")
        if parameter.dtype.itemsize == 1 and parameter.dtype != torch.bool:
            quantized.append(f"{name} ({parameter.dtype})")
    if quantized:
        raise ValueError(
            f"{quantized[0]} is quantized, and quantized weights cannot be sharded exactly. Load the model without "
            "quantization; to save memory, train LoRA adapters over bf16 weights, or use cpu_offload=True."
        )
    shapes = checksum([(name, p.shape, p.requires_grad, p.is_meta) for name, p in module.named_parameters()])
    reports = roll_call(mesh, Report(Place.SETUP, wish=shapes))
    if odd := [rank for rank, report in enumerate(reports) if report.wish != reports[0].wish]:
        raise ValueError(
            f"The module of {name_ranks(odd)} differs from rank 0's in the names, shapes or freezing of its "
            "parameters. Build the same module on every rank."
        )


@torch.no_grad()
def place(
    parameters: Iterable[nn.Parameter], mesh: Mesh, options: Options, in_float32: Collection[nn.Parameter] = ()
) -> None:
    """Move parameters to the device, in the dtype in which they are kept. Those on the meta device stay there."""
    for parameter in parameters:
        # A frozen weight needs no fp32 master: if it came in the dtype in which it is used, it stays so.
        stays = not parameter.is_floating_point() or (
            not parameter.requires_grad and parameter.dtype == options.compute_dtype
        )
        dtype = torch.float32 if parameter in in_float32 else parameter.dtype if stays else options.master_dtype
        parameter.data = _from_rank_zero(parameter.data.to(dtype), mesh)


def place_buffers(module: nn.Module, mesh: Mesh) -> None:
    """Buffers keep their dtype: rotary tables in half precision would lose the far positions."""
    for buffer in module.buffers():
        buffer.data = _from_rank_zero(buffer.data, mesh)


def keep_norm_dtypes(module: nn.Module) -> None:
    """Have torch's norms take half-precision weights, and return the dtype that they were given."""
    for norm in module.modules():
        if isinstance(norm, nn.LayerNorm):  # CUDA's autocast would hand fp32 to the modules that follow
            norm.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype) if inputs else output)
        elif isinstance(norm, _BATCH_NORMS) and norm.affine and norm.track_running_stats:
            _match_running_statistics(norm)


def _match_running_statistics(norm: Any) -> None:
    @around(norm)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with standing_in(
            {(norm, name): getattr(norm, name).to(norm.running_mean.dtype) for name in ("weight", "bias")}
        ):
            return inner(*args, **kwargs)


def _from_rank_zero(tensor: Tensor, mesh: Mesh) -> Tensor:
    if tensor.is_meta:
        return tensor
    tensor = tensor.to(mesh.device).contiguous()
    if mesh.topology.world_size > 1 and tensor.numel():
        dist.broadcast(as_bytes(tensor), src=0)  # no backend takes every dtype
    return tensor
