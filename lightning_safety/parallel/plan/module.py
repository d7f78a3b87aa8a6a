"""The plan for a whole module: what is split how. What cannot be split exactly is refused here."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from lightning_safety.compat.transformers.models import find_models
from lightning_safety.compat.transformers.weights import float32_names
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.plan.anatomy import has_activated_lora, is_attention
from lightning_safety.parallel.plan.block import BlockPlan, plan_block
from lightning_safety.parallel.plan.experts import check_experts, find_experts
from lightning_safety.parallel.plan.float8 import check_float8_layers, plan_float8, spared_weights
from lightning_safety.parallel.plan.masks import text_stacks, why_mask_is_needed
from lightning_safety.parallel.plan.structure import Stack, find_stacks, shared_parameters
from lightning_safety.parallel.plan.tensor_parallel.resolve import check_divisible, check_overrides, resolve_styles
from lightning_safety.parallel.plan.tensor_parallel.styles import Styles

_ACTIVATED_LORA = "has an activated LoRA (alora_invocation_tokens), which counts tokens from the end of each row"


@dataclass(frozen=True)
class StackPlan:
    stack: Stack
    blocks: tuple[BlockPlan, ...]
    drops_padding: bool = False

    @property
    def splits_sequence(self) -> bool:
        return self.blocks[0].splits_sequence

    @property
    def is_split(self) -> bool:
        """If not, each rank of a model-parallel group computes the stack in full."""
        return self.splits_sequence or self.blocks[0].tensor_parallel

    @property
    def shares_experts(self) -> bool:
        return any(plan.experts for plan in self.blocks)

    @property
    def styles(self) -> Styles:
        return {plan.block.get_submodule(path): style for plan in self.blocks for path, style in plan.styles.items()}


@dataclass(frozen=True)
class Plan:
    stacks: tuple[StackPlan, ...]
    shared: frozenset[nn.Parameter]  # between a block and something outside it, and therefore sharded with the root
    replicated: frozenset[nn.Parameter]  # kept whole on every rank
    float32: frozenset[nn.Parameter]  # those of them that stay in fp32 beside half precision


class Original(NamedTuple):
    """What a twin takes over from the model that it stands for, so that both are split alike."""

    styles: Styles
    dtype: torch.dtype


def make_plan(module: nn.Module, options: Options, original: Original | None = None) -> Plan:
    given, dtype = original or (None, options.compute_dtype)
    stacks = find_stacks(module, options.wrap)
    if options.activation_checkpointing and has_activated_lora(module):
        raise ValueError(
            "activation_checkpointing cannot recompute an activated LoRA (alora_invocation_tokens), whose offsets PEFT "
            "keeps only for a model's own checkpointing. Call model.gradient_checkpointing_enable() instead."
        )
    if options.expert_parallel_size > 1:
        check_experts(stacks, options.expert_parallel_size)
    shared, float32 = shared_parameters(module, stacks), _float32_weights(module, dtype)
    plans = _plan_stacks(stacks, shared, float32, options, given)
    if options.padding_free:
        unpadded = _unpadded_stacks(module, stacks)
        plans = [replace(plan, drops_padding=plan.stack in unpadded) for plan in plans]
    if options.float8:
        spared = spared_weights(module, shared, float32)
        plans = [replace(plan, blocks=tuple(plan_float8(b, spared, options) for b in plan.blocks)) for plan in plans]
        check_float8_layers([block for plan in plans for block in plan.blocks], options)
    return Plan(tuple(plans), frozenset(shared), replicated_parameters(module, dtype), float32)


def replicated_parameters(module: nn.Module, dtype: torch.dtype = torch.float16) -> frozenset[nn.Parameter]:
    """Single numbers, integer tables, and what stays in fp32 beside ``dtype``, by default beside any."""
    return _float32_weights(module, dtype) | {p for p in module.parameters() if not p.ndim or not p.is_floating_point()}


def _float32_weights(module: nn.Module, dtype: torch.dtype) -> frozenset[nn.Parameter]:
    """Those that transformers keeps in fp32 in a model of ``dtype``, such as some routers.

    An FSDP unit has one dtype, and units of their own would add collectives to blocks that some ranks skip. These
    weights are few, so they are replicated instead.
    """
    found = set()
    for model in find_models(module):
        weights = dict(model.named_parameters(remove_duplicate=False))
        found |= {weights[name] for name in float32_names(model, weights, dtype) if weights[name].is_floating_point()}
    return frozenset(found)


def _plan_stacks(
    stacks: list[Stack], shared: Set[nn.Parameter], float32: Set[nn.Parameter], options: Options, given: Styles | None
) -> list[StackPlan]:
    """Split every stack that can be. A trained Hugging Face model must be; a frozen one, or a plain module, may not."""
    if options.tensor_parallel_size > 1:
        check_overrides(options.tensor_parallel_plan, stacks)
    plans, refusals = [], []
    for stack in stacks:
        try:
            styles, sequence = _split(stack, stacks, {*shared, *float32}, options, given)
        except ValueError as refusal:
            if stack.model is not None and any(parameter.requires_grad for parameter in stack.model.parameters()):
                raise
            styles, sequence = {}, False
            refusals.append(refusal)
        # Embeddings in fp32 mean that the model wants its hidden states in fp32 between the blocks.
        wide = any(isinstance(part, nn.Embedding) and part.weight in float32 for part in stack.owner.children())
        cast = None if stack.model is None or wide else options.compute_dtype
        blocks = [
            plan_block(name, block, styles, sequence, None if index else cast, options)
            for index, (name, block) in enumerate(stack.blocks.items())
        ]
        plans.append(StackPlan(stack, tuple(blocks)))

    if refusals and not any(plan.is_split for plan in plans):
        raise refusals[0]
    if options.tensor_parallel_size > 1 and not any(plan.styles for plan in plans):
        raise ValueError(
            f"tensor_parallel_size={options.tensor_parallel_size} would split nothing: "
            f"{stacks[0].title if stacks else 'this module'} has no tensor-parallel plan, and none of that size "
            "could be inferred. Try a size that divides its heads and widths, give a plan as "
            "tensor_parallel_plan={'layers.*.mlp.up_proj': 'colwise', ...}, or train without tensor parallelism."
        )
    if options.splits_sequence and not stacks:
        raise ValueError(
            "context_parallel_size splits the layers of a Hugging Face model, and this module has none. Train it "
            "without context parallelism."
        )
    return plans


def _unpadded_stacks(module: nn.Module, stacks: list[Stack]) -> list[Stack]:
    """A trained model for text must be able to drop its padding. Any other keeps it if it cannot."""
    found, refusals = [], []
    for model in find_models(module):
        text = text_stacks(module, model)
        own = [stack for stack in stacks if text and stack.blocks == text[0].blocks]
        problem = why_mask_is_needed(model, text)
        if not (problem or own):
            problem = "wrap names other blocks than its layers"
        elif not problem and own[0].drops_layers:
            problem = "it skips layers at random (layerdrop)"
        elif not problem and has_activated_lora(model):
            problem = f"it {_ACTIVATED_LORA}"
        if problem is None:
            found += own
            continue
        refusals.append(f"padding_free=True cannot join the rows of {type(model).__name__}: {problem}")
        if text and any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError(f"{refusals[-1]}. Train it without padding_free.")
    if not found:
        problem = refusals[0] if refusals else "padding_free=True needs a Hugging Face model, and this module has none"
        raise ValueError(f"{problem}. Train it without padding_free.")
    return found


def _split(
    stack: Stack, stacks: list[Stack], shared: set[nn.Parameter], options: Options, given: Styles | None
) -> tuple[Styles, bool]:
    """The stack's styles, and whether its sequence is split."""
    styles: Styles = {}
    if given is not None:
        styles = {m: given[m] for block in stack.blocks.values() for m in block.modules() if m in given}
    elif options.tensor_parallel_size > 1:
        styles = resolve_styles(stack, options.tensor_parallel_plan, shared, options.tensor_parallel_size)
        for block in stack.blocks.values() if options.expert_parallel_size > 1 else ():
            routed = {part for layers in find_experts(block).values() for part in layers[0].modules()}
            styles = {module: style for module, style in styles.items() if module not in routed}
        check_divisible(stack, styles, options.tensor_parallel_size)
    if options.splits_sequence:
        _check_splittable(stack, stacks, options)
    if options.context_parallel_size > 1:
        _check_attention(stack)
    return styles, options.splits_sequence


def _check_splittable(stack: Stack, stacks: list[Stack], options: Options) -> None:
    option = "context_parallel_size" if options.context_parallel_size > 1 else "sequence_parallel"
    if stack.model is None:
        problem = "is not a Hugging Face model, so we do not know where it mixes tokens"
    elif sum(other.model is stack.model for other in stacks) > 1:
        problem = "has more than one stack of layers, as encoder-decoder and vision-language models do"
    elif stack.drops_layers:
        problem = "skips layers at random (layerdrop)"
    elif has_activated_lora(stack.owner):
        problem = _ACTIVATED_LORA
    else:
        return
    raise ValueError(f"{option} cannot split the sequence: {stack.title} {problem}. Train it without {option}.")


def _check_attention(stack: Stack) -> None:
    if not any(is_attention(module) for block in stack.blocks.values() for module in block.modules()):
        raise ValueError(
            f"context_parallel_size splits attention, but {stack.title} has none, as with state-space and recurrent "
            "models. Train it without context parallelism."
        )
