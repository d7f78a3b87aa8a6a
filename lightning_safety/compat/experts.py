"""transformers' experts interface, and the adapters that PEFT's ``target_parameters`` puts around such experts."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_MARKS = ("config", "has_bias", "is_transposed", "num_experts")  # the first three are the interface's own
SHARE_SETTINGS = ("num_experts", "fan_in_fan_out")  # all attributes that change for a share of the experts
_SKIPPING = ("auto", "grouped_mm")


def has_experts_interface(module: nn.Module) -> bool:
    """Whether it stacks experts, and takes tokens, the numbers of their experts and the weights of those."""
    return all(name in vars(module) for name in _MARKS) and hasattr(module.config, "_experts_implementation")


def allow_skipping(experts: nn.Module) -> None:
    """Have the number ``num_experts`` stand for no expert, where transformers knows of that."""
    if "_is_expert_parallel" in vars(experts):
        vars(experts)["_is_expert_parallel"] = True


def skips(experts: Any) -> bool:
    """Whether such choices cost no product, and the rows that the kernel leaves unwritten for them are cleared."""
    return vars(experts).get("_is_expert_parallel", False) and experts.config._experts_implementation in _SKIPPING


def layers_of(experts: Any) -> Iterator[Any]:
    """PEFT's wrappers from the outside in, one for each adapted parameter, and last the experts themselves."""
    yield experts
    if "parameter_name" in vars(experts):
        yield from layers_of(experts.base_layer)


def adapted_parameters(module: nn.Module) -> set[tuple[nn.Module, str]]:
    """The owner and the name of each parameter that such a wrapper adapts, be it the experts' or a router's."""
    chains = (list(layers_of(part)) for part in module.modules())
    return {(chain[-1], chain[0].parameter_name) for chain in chains if len(chain) > 1}


def as_buffers(tensors: Mapping[tuple[nn.Module, str], Tensor]) -> dict[tuple[nn.Module, str], Any]:
    """Attributes with which these tensors stand in for adapted parameters. A wrapper can take over no plain one."""
    tables: dict[tuple[nn.Module, str], Any] = {}
    for (owner, name), tensor in tensors.items():
        del tables.setdefault((owner, "_parameters"), dict(owner._parameters))[name]
        tables.setdefault((owner, "_buffers"), dict(owner._buffers))[name] = tensor
    return tables


def adapter_factors(wrapper: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers whose weights are (experts x rank, inputs), and those whose weights are (outputs, rank x experts)."""
    return list(wrapper.lora_A.values()), list(wrapper.lora_B.values())


def adapter_settings(wrapper: Any, count: int) -> dict[str, object]:
    """The attributes with which a wrapper adapts only so many experts. It takes a single one for a linear layer."""
    return {"num_experts": count, "fan_in_fan_out": not vars(wrapper).get("_did_swap_in_out_features", False)}


def adapter_state(wrapper: Any) -> object:
    """What decides, apart from the weights, what a wrapper adds."""
    return None if wrapper.disable_adapters else (wrapper.active_adapters, wrapper.scaling)
