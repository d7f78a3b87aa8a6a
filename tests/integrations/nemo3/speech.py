"""A NeMo 3 training script, set up through Hydra as NeMo's own are. It knows nothing of this package."""

import lightning.pytorch as pl
from nemo.collections.asr.models import EncDecCTCModel
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg


@hydra_runner(config_path=".", config_name="speech")
def main(cfg):
    trainer = pl.Trainer(**resolve_trainer_cfg(cfg.trainer))
    exp_manager(trainer, cfg.exp_manager)
    trainer.fit(EncDecCTCModel(cfg=cfg.model, trainer=trainer))


if __name__ == "__main__":
    main()
