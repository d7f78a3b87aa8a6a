"""Loggers work on rank 0 alone. The options by which they would need the weights or a checkpoint file are refused."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn

from lightning_safety.compat.lightning import stock
from lightning_safety.compat.lightning.namespaces import either
from lightning_safety.distributed.host_group import HostGroup


def check_loggers(trainer: Trainer) -> None:
    saves = trainer.state.fn == TrainerFn.FITTING and trainer.checkpoint_callbacks
    has_example = trainer.lightning_module.example_input_array is not None
    for logger in trainer.loggers:
        name = type(logger).__name__
        if saves and (argument := stock.uploads_checkpoints(logger)):
            raise ValueError(
                f"{name}'s {argument} uploads checkpoints that are single files, and would pass over those of "
                f"fsdp2_safe, which are folders. Set {argument}=False. After fit, upload the folder "
                "trainer.checkpoint_callback.best_model_path, or what `lightning-safety export` makes of it."
            )
        if has_example and isinstance(logger, either(TensorBoardLogger)) and stock.traces_graph(logger):
            raise ValueError(
                f"{name}'s log_graph traces the model on rank 0 alone, which has only shards of the weights. Set "
                "log_graph=False, or call logger.experiment.add_graph(module, example) before the module is sharded."
            )


def check_watchers(module: LightningModule, hosts: HostGroup) -> None:
    """A collective call, since only rank 0 has the hooks."""
    if hosts.size > 1 and hosts.any([any(map(stock.has_watched_parameters, module.modules()))])[0]:
        raise ValueError(
            "WandbLogger.watch with log='parameters' or log='all' reads the weights on rank 0 alone, which has only "
            "shards of them. Use log='gradients'."
        )
