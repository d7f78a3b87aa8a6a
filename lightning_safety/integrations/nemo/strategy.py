"""Our strategy, taught the habits of NeMo's automodel, its checkpoint callback and its ``AutoResume``."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from typing_extensions import override

from lightning_safety.checkpoint.storage.paths import AnyPath
from lightning_safety.compat.nemo import given_arguments, is_automodel
from lightning_safety.compat.transformers.models import IGNORE_INDEX
from lightning_safety.integrations.nemo.lora import describe_adapter
from lightning_safety.strategies import FSDP2SafeStrategy
from lightning_safety.strategies.checkpointing import Checkpoints, PathLike


class _AutomodelCheckpoints(Checkpoints):
    @override
    def _path(self, filepath: PathLike) -> AnyPath:
        """NeMo names a checkpoint ``x.ckpt``, and then looks for it at ``x``."""
        path = super()._path(filepath)
        return path if path.exists() else path.parent / path.name.removesuffix(".ckpt")

    @override
    def _describe_models(self) -> list[dict[str, Any]]:
        adapter = describe_adapter(self._module)
        return super()._describe_models() if adapter is None else [adapter]


class AutomodelStrategy(FSDP2SafeStrategy):
    """``FSDP2SafeStrategy``, with the same arguments, for NeMo 2's unchanged ``HFAutoModelForCausalLM``.

    ``apply`` and the command line's ``fsdp2_safe(...)`` put it into a recipe. Name it yourself in a script that builds
    its own Trainer.
    """

    _checkpoints_class = _AutomodelCheckpoints

    @override
    def connect(self, model: LightningModule) -> None:
        if not is_automodel(model):
            raise ValueError(
                f"Under NeMo, fsdp2_safe trains HFAutoModelForCausalLM, and this model is {type(model).__name__}. "
                "A Megatron model needs MegatronStrategy; any other LightningModule takes FSDP2SafeStrategy."
            )
        super().connect(model)

    @override
    def _meet_automodel(self) -> None:
        """Nothing to warn of."""

    @override
    def setup(self, trainer: Trainer) -> None:
        if (restore := getattr(self, "restore_config", None)) is not None:
            raise ValueError(
                f"AutoResume's restore_config names {restore.path}, which only MegatronStrategy loads. Start from "
                "other weights with model_name, or continue a run with resume_from_path."
            )
        for callback in trainer.checkpoint_callbacks:
            if hasattr(callback, "save_optim_on_train_end"):
                self._keep_resumable(callback)

        # NeMo computes in the dtype that it loads. Lightning's default precision would widen that to float32.
        if given_arguments(trainer).get("precision") is None and trainer.lightning_module.model.dtype == torch.bfloat16:
            self.precision_plugin.precision = "bf16-true"
        self._tokens_reported = 0
        super().setup(trainer)

    @override
    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        """Weight the loss as if NeMo's step returned its own ``loss_weight``."""
        counted = batch["labels"] != IGNORE_INDEX
        if (mask := batch.get("loss_mask")) is not None:
            counted &= mask.view_as(counted) != 0
        self._labels = counted.sum()
        output = super().training_step(batch, *args, **kwargs)
        if not isinstance(output, Tensor):
            return output
        self._steps.give_weight(self._labels)
        return {"loss": output, "loss_weight": self._labels}

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        """Make the figures behind ``reduced_train_loss`` and ``tps`` the whole job's, as NeMo does only under its own
        strategies. Ranks that disagreed on the loss would also disagree on a checkpoint's name.
        """
        super().post_backward(closure_loss)
        module: Any = self.lightning_module
        labels = self._labels.item() if self._loss_weighting == "token" else 1
        earlier = self._tokens_reported if len(module.loss_buffer) > 1 else 0
        own = torch.tensor([module.loss_buffer[-1] * labels, labels, module.n_tok - earlier], device=self.root_device)
        loss, labels, tokens = self.reduce(own, reduce_op="sum").tolist()
        module.loss_buffer[-1] = loss / max(labels, 1)
        module.n_tok = self._tokens_reported = earlier + round(tokens)

    def _keep_resumable(self, callback: Any) -> None:
        """``AutoResume`` takes the newest folder named ``*last``, whatever is in it."""
        callback.save_optim_on_train_end = True
        if self._checkpoints.in_background:  # NeMo would make the folder, for its context, before the weights are in it
            callback.always_save_context = callback.save_context_on_train_end = False
