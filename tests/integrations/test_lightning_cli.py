import csv
import runpy
import sys
from datetime import timedelta

from lightning_safety import safety_callbacks
from tests.integrations.pretrained import save_model
from tests.support import ranks

EXAMPLE = ranks.ROOT / "examples/finetune_cli.py"


def fit(folder, *overrides):
    from lightning.pytorch.cli import LightningCLI

    settings = [f"--model.name={folder}", "--model.length=16", "--trainer.max_steps=2", "--trainer.logger=CSVLogger"]
    hardware = ["--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.logger.save_dir={folder}"]
    sys.argv = [str(EXAMPLE), "fit", f"--config={EXAMPLE.with_suffix('.yaml')}", *settings, *hardware, *overrides]
    trainer = LightningCLI(runpy.run_path(EXAMPLE)["FineTuner"]).trainer
    return trainer.strategy._timeout, {type(callback) for callback in trainer.callbacks}


def test_the_example_takes_strategy_and_callbacks_from_yaml(tmp_path):
    save_model(tmp_path)
    outcome, _ = ranks.launch(2, fit, tmp_path, "--trainer.strategy.context_parallel_size=2")
    assert outcome.exitcode == 0, outcome.output

    timeout, callbacks = outcome.value
    assert timeout == timedelta(seconds=600)
    assert callbacks >= {type(callback) for callback in safety_callbacks()}
    assert "sequence split in 2, recomputed selectively" in outcome.output
    with next(tmp_path.rglob("metrics.csv")).open() as metrics:
        assert {"loss", "grad/norm", "throughput/tokens"} <= set(next(csv.reader(metrics)))
