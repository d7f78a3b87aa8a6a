"""The example, with all callbacks, from the first evaluation to the exported model."""

import os
import sys

from tests.examples.test_finetune import EXAMPLE, assert_trained_and_exported, run_script, small_model_flags
from tests.support import ranks


def test_one_device(tmp_path):
    output = run_script([*small_model_flags(tmp_path / "model"), "--devices=1"], tmp_path)
    assert_trained_and_exported(output, tmp_path)


def run_on_this_rank(flags, folder):
    os.chdir(folder)
    sys.argv = ["finetune.py", *flags]
    EXAMPLE["main"]()
    sys.stdout.flush()


def test_data_and_tensor_parallel_ranks(tmp_path):
    flags = [*small_model_flags(tmp_path / "model"), "--tp-size=2", "--sequence-parallel", "--enable-grad-ckpt"]
    flags += ["--devices=1", "--num-nodes=4"] if ranks.ON_GPU else ["--devices=4"]
    outcomes = ranks.launch(4, run_on_this_rank, flags, tmp_path)
    assert not any(outcome.exitcode for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    assert_trained_and_exported(outcomes[0].output, tmp_path)
