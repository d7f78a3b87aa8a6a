"""Which of the experts' weights a rank keeps, and how the module is made to compute with those alone.

At rest each weight is a DTensor of its whole shape, cut over the expert-parallel ranks and then by FSDP. What FSDP
gathers is a plain tensor with this rank's experts, so kernels, PEFT and 4-bit weights see a smaller module and no more.
"""

from collections.abc import Callable, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_safety.compat.experts import adapter_factors, adapter_settings, layers_of
from lightning_safety.compat.torch.sharding import fsdp
from lightning_safety.distributed.collectives import all_to_all, local_chunk, with_summed_gradient
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.transforms.fsdp import shard
from lightning_safety.parallel.wrapping import Forward, standing_in, wrap


class OwnExperts:
    """Makes the module an FSDP unit, whose gathering is left to the caller."""

    def __init__(self, module: Any, left_out: Set[nn.Parameter], mesh: Mesh, options: Options) -> None:
        self._module, self._mesh = module, mesh
        *self.adapters, self.base = layers_of(module)
        self._total: int = self.base.num_experts
        self.held = self._total // mesh.expert.size
        self._views: dict[tuple[nn.Module, str], Callable[[Tensor], Tensor]] = {}  # where the gathered is not enough
        # Only for a forward: whoever merges an adapter, or counts tokens by expert, needs the whole number.
        self._sizes: dict[tuple[nn.Module, str], Any] = {(self.base, "num_experts"): self.held}
        for adapter in self.adapters:
            self._sizes |= {(adapter, name): value for name, value in adapter_settings(adapter, self.held).items()}
        self._shard(left_out, options)
        wrap(module, self._forward)

    def _shard(self, left_out: Set[nn.Parameter], options: Options) -> None:
        group, factors = self._mesh.expert, list(map(adapter_factors, self.adapters))
        by_rows, by_columns = ({layer for pair in factors for layer in pair[half]} for half in range(2))
        for name, buffer in self.base.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.shape[:1] == (self._total,):
                self._views[self.base, name] = lambda whole: whole.chunk(group.size)[group.rank]
        for owner in self._module.modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                is_stack = weight.shape[:1] == (self._total,) and (weight.ndim > 1 or owner is self.base)
                if weight in left_out:
                    if is_stack:
                        self._views[owner, name] = partial(local_chunk, dim=0, group=group)
                    continue
                if owner in by_columns:
                    is_cut = len(weight) % group.size == 0
                    self._views[owner, name] = partial(self._own_columns, is_cut)
                elif not (is_cut := is_stack or owner in by_rows):  # such as a norm that all experts have in common
                    self._views[owner, name] = partial(with_summed_gradient, group=group)
                setattr(owner, name, self._distribute(weight, is_cut))
        shard(self._module, self._mesh.across_experts, left_out, options)
        fsdp.gather_local_parts(self._module)
        fsdp.remove_hooks(self._module)
        # A rank's gradient is already the sum over its expert-parallel group, and FSDP takes the mean over the groups.
        self._module.set_all_reduce_hook(partial(_divide, group.size))

    def _distribute(self, weight: nn.Parameter, is_cut: bool) -> nn.Parameter:
        assert self._mesh.along_experts is not None
        part = local_chunk(weight.data, 0, self._mesh.expert) if is_cut else weight.data
        whole = DTensor.from_local(part, self._mesh.along_experts, [Shard(0) if is_cut else Replicate()])
        return nn.Parameter(whole, weight.requires_grad)

    def _own_columns(self, is_cut: bool, weight: Tensor) -> Tensor:
        """LoRA's second factor interleaves the experts, which no DTensor can follow. So it rests cut by its rows."""
        group, by_expert = self._mesh.expert, weight.unflatten(1, (-1, self._total))
        if is_cut:
            return all_to_all(by_expert, 2, 0, group).flatten(1)
        return local_chunk(with_summed_gradient(by_expert, group), 2, group).flatten(1)

    def _forward(self, inner: Forward, *args: Any, **kwargs: Any) -> Any:
        with standing_in(self._sizes | {slot: view(getattr(*slot)) for slot, view in self._views.items()}):
            return inner(*args, **kwargs)


def _divide(divisor: int, gradients: Tensor) -> None:
    gradients.div_(divisor)
    if not gradients.is_cpu:
        # With a hook, FSDP goes on in another stream than the one that owns this buffer. Unless there are replicas it
        # keeps no reference, so the next unit could reduce into it while it is still being cast, added or offloaded.
        gradients.record_stream(torch.get_device_module(gradients.device).current_stream())
