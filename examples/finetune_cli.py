"""``finetune.py``'s model and text under ``LightningCLI``, with the strategy and the callbacks set from YAML.

    python finetune_cli.py fit --config finetune_cli.yaml
    python finetune_cli.py fit --config finetune_cli.yaml --trainer.strategy.context_parallel_size 2

Nothing here imports ``lightning_safety``: the class paths in the YAML do. ``LightningCLI`` needs
``jsonargparse[signatures]``.
"""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = Path(__file__).with_name("station_log.txt")


class FineTuner(L.LightningModule):
    def __init__(self, name: str, text: Path = TEXT, length: int = 128) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(text.read_text("utf-8-sig"), split_special_tokens=True, verbose=False).input_ids
        self.rows = torch.tensor(tokens).unfold(0, length, length)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows, shuffle=True)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss


if __name__ == "__main__":
    LightningCLI(FineTuner)
