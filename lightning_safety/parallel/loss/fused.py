"""``fused_loss``: a forward that gets labels computes its loss without ever holding the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_safety.compat.torch.graph import note_count
from lightning_safety.compat.transformers.models import find_models
from lightning_safety.distributed.collectives import all_reduce
from lightning_safety.distributed.mesh import Mesh
from lightning_safety.distributed.seeds import seeded
from lightning_safety.parallel.deferred import Chunks, built, recipe_of
from lightning_safety.parallel.loss.chunks import summed_cross_entropy
from lightning_safety.parallel.loss.logits import Logits, refusal
from lightning_safety.parallel.loss.padding import is_causal, is_needless
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.wrapping import Forward, Signature, around


def language_models(module: nn.Module) -> list[Any]:
    """The models whose loss is fused: those with a head over a vocabulary. There must be one."""
    models = find_models(module)
    if found := [model for model in models if model.get_output_embeddings() is not None]:
        return found
    if models:
        raise refusal(type(models[0]).__name__, "has no head over a vocabulary")
    raise refusal(type(module).__name__, "holds no Hugging Face model")


def fuse_loss(model: Any, mesh: Mesh, options: Options) -> None:
    signature, running = Signature(model), list[_Fusion | None]()
    causal = is_causal(model) and not options.padding_free  # which needs to see the padding

    @around(model.get_output_embeddings())
    def head(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        if not running or running[-1] is None:
            return inner(*args, **kwargs)
        with running[-1]:
            return inner(*args, **kwargs)

    @around(model)
    def forward(inner: Forward, *args: Any, **kwargs: Any) -> Any:
        given = signature.named(args, kwargs)
        labelled = given.get("labels") is not None
        if labelled and causal and is_needless(kwargs.get("attention_mask"), given, model.config):
            # With no mask at all, the positions would be read as packing.
            kwargs["attention_mask"] = torch.ones_like(kwargs["attention_mask"])
        if labelled and "skip_logits" in signature.names:  # Liger's forward, which then leaves the loss to us
            kwargs["skip_logits"] = False
        running.append(_Fusion(type(model).__name__, mesh, options) if labelled else None)
        try:
            output = inner(*args, **kwargs)
        finally:
            fusion = running.pop()
        if fusion is None:
            return output
        if not fusion.done:
            raise refusal(fusion.title, "does not take a cross-entropy of what a linear layer in its head returns")
        if isinstance(output, tuple):
            return tuple(None if isinstance(value, Logits) else value for value in output)
        return type(output)(**{name: value for name, value in output.items() if not isinstance(value, Logits)})


def try_losses(module: nn.Module, mesh: Mesh) -> None:
    """Run the trained models on a few tokens, so that a refusal comes before the first step. A collective call."""
    modes = {part: part.training for part in module.modules()}
    tokens = torch.ones(1, 2, dtype=torch.long, device=mesh.device)
    with torch.no_grad(), seeded(0, mesh.device), torch.compiler.set_stance("force_eager"):
        for model in language_models(module):
            if model.main_input_name == "input_ids" and any(p.requires_grad for p in model.parameters()):
                model.eval().forward(input_ids=tokens, labels=tokens)
    for part, training in modes.items():
        part.training = training


class _Fusion(TorchFunctionMode):
    """One forward's loss. While the head runs, its linear layer returns ``Logits`` in place of a tensor."""

    def __init__(self, title: str, mesh: Mesh, options: Options) -> None:
        super().__init__()
        self.title, self.done = title, False
        self._mesh, self._options = mesh, options

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
        if isinstance(input, Logits):
            raise refusal(self.title, "has more than one linear layer in its head, as with a LoRA adapter there")
        device = input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        bias = None if bias is None else bias.to(dtype)
        return Logits(input.to(dtype), weight.to(dtype), bias, dtype, self.title, self._cross_entropy)

    def _cross_entropy(self, logits: Logits, targets: Tensor, ignored: int, reduction: str) -> Tensor:
        """Ignored tokens never reach the head, and a model-parallel group shares the others."""
        self.done, mesh = True, self._mesh
        labelled = targets != ignored
        if len(stray := targets[labelled & ((targets < 0) | (targets >= len(logits.weight)))]):
            raise IndexError(f"Target {int(stray[0])} is out of bounds: {self.title} has {len(logits.weight)} logits.")
        rows = labelled.nonzero().flatten()
        mine, hidden = self._share(rows, logits.hidden)
        compiled = self._options.compile
        loss = summed_cross_entropy(hidden, logits.weight, logits.bias, targets[mine], logits.curve, compiled)
        loss = all_reduce(all_reduce(loss, mesh.tensor), mesh.context)
        return loss if reduction == "sum" else note_count(loss / max(len(rows), 1), labelled.sum(dtype=loss.dtype))

    def _share(self, rows: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's part of the rows, and their hidden states. Of a split sequence, it takes those that it holds."""
        topology, chunks = self._mesh.topology, recipe_of(hidden)
        if not isinstance(chunks, Chunks) or not (places := chunks.tokens[rows]).all():
            mine = rows.tensor_split(topology.model_parallel_size)[topology.rank - topology.first_in_group]
            return mine, built(hidden).index_select(0, mine)
        held = ((places >= chunks.own.start) & (places < chunks.own.stop)).nonzero().flatten()
        if not self._options.sequence_parallel:  # the tensor-parallel ranks have the same chunk
            held = held.tensor_split(self._mesh.tensor.size)[self._mesh.tensor.rank]
        return rows[held], chunks.source.flatten(0, 1).index_select(0, places[held] - chunks.own.start)
