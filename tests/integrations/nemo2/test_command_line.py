import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.ranks import ROOT

pytestmark = pytest.mark.usefixtures("entry_points")


def run(folder, *command):
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finetune(assets, folder, *overrides):
    factory = f"hf_auto_model_for_causal_lm(model_name={assets / 'model'},dir={folder},max_steps=2,num_gpus_per_node=2)"
    local = ["trainer.accelerator=cpu", f"data.path_or_dataset={assets / 'data'}", f"data.cache_dir={assets / 'cache'}"]
    nemo = Path(sys.executable).with_name("nemo")
    return run(folder, nemo, "llm", "finetune", "--yes", "--direct", "--factory", factory, *local, *overrides)


def logged_steps(folder, key):
    [file] = folder.rglob("events.out.*")
    return len(EventAccumulator(str(file)).Reload().Scalars(key))


def test_overrides_bring_the_strategy_and_the_callbacks(assets, tmp_path):
    strategy = "trainer.strategy=fsdp2_safe(tensor_parallel_size=2,sequence_parallel=True)"
    done = finetune(assets, tmp_path, strategy, "trainer.callbacks+=safety_callbacks()")
    assert done.returncode == 0, done.stdout
    assert "context 1 x tensor 2" in done.stdout
    assert logged_steps(tmp_path, "grad/norm") == logged_steps(tmp_path, "train_step_timing in s") == 2


def test_an_unknown_option_is_told_the_known_ones(assets, tmp_path):
    done = finetune(assets, tmp_path, "trainer.strategy=fsdp2_safe(tp_size=2)")
    assert done.returncode != 0
    assert "no option tp_size. It takes tensor_parallel_size" in done.stdout


def test_the_example_trains(assets, tmp_path):
    flags = ["--model", assets / "model", "--data", assets / "data", "--max-steps", "2", "--devices", "2"]
    done = run(
        tmp_path, sys.executable, ROOT / "examples/nemo_finetune.py", *flags, "--cp-size=2", "--enable-grad-ckpt"
    )
    assert done.returncode == 0, done.stdout
    assert "sequence split in 2, recomputed" in done.stdout
    assert logged_steps(tmp_path, "reduced_train_loss") == 2
