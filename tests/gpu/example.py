"""The example, with all callbacks, from the first evaluation to the exported model."""

from tests.examples.scripts import output_of, run_on_this_rank, run_script, small_model_flags
from tests.examples.test_finetune import assert_trained_and_exported
from tests.support import ranks


def test_one_device(tmp_path):
    output = run_script([*small_model_flags(tmp_path / "model"), "--devices=1"], tmp_path)
    assert_trained_and_exported(output, tmp_path)


def test_data_and_tensor_parallel_ranks(tmp_path):
    flags = [*small_model_flags(tmp_path / "model"), "--tp-size=2", "--sequence-parallel", "--enable-grad-ckpt"]
    flags += ["--devices=1", "--num-nodes=4"] if ranks.ON_GPU else ["--devices=4"]
    assert_trained_and_exported(output_of(4, run_on_this_rank, "finetune", flags, tmp_path), tmp_path)
