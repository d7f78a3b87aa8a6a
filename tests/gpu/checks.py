"""All that needs a GPU, the most telling first. A check is one row."""

from tests.gpu.runner import Check, pytest

SPEED = ["benchmarks/speed.py", "--rounds=2", "--steps=8"]
BEST = ["hand-compiled-flat", "ours"]

CHECKS = [
    Check("example", 180, pytest("gpu/example.py")),
    Check(
        "parity",
        200,
        pytest(
            "strategies/test_layouts.py::test_tensor_sequence_and_context_parallelism_together",
            "strategies/test_layouts.py::test_random_layouts_lengths_and_masks[0-2]",
            "strategies/test_layouts.py::test_random_layouts_lengths_and_masks[2-4]",
            "strategies/test_precision.py::test_fp16_with_clipping_accumulation_and_a_fused_optimizer",
        ),
    ),
    Check(
        "fused_loss",
        150,
        pytest(
            "compat/torch/test_matmul.py",
            "parallel/test_loss_chunks.py",
            "parallel/test_loss.py::test_layouts",
            "parallel/test_loss.py::test_a_rank_without_labels[dp]",
        ),
    ),
    Check(
        "padding_free",
        150,
        pytest(
            "parallel/test_padding_free.py::test_the_kernel_is_attention_within_each_document",
            "parallel/test_padding_free.py::test_half_precision_on_the_kernel",
        ),
    ),
    Check(
        "experts",
        200,
        pytest(
            "parallel/experts/test_parity.py",
            "parallel/experts/test_uneven_ranks.py",
        ),
    ),
    Check("compile", 200, pytest("gpu/compiler.py")),
    Check(
        "float8",
        100,
        pytest("parallel/test_float8.py::test_one_rank_gives_the_update_of_torchaos_conversion"),
        needs=("torchao",),
    ),
    Check(
        "qlora",
        200,
        pytest("parallel/test_four_bit.py::test_three_steps_match_one_process"),
        needs=("bitsandbytes",),
    ),
    Check("liger", 200, pytest("parallel/test_liger.py"), needs=("liger_kernel",)),
    Check(
        "attention",
        150,
        pytest(
            "parallel/test_attention_guard.py::test_the_calls_that_trip_cudnn_get_their_true_gradients",
            "parallel/test_attention_guard.py::test_the_shape_that_faults_flash_attention_trains",
        ),
    ),
    Check(
        "save",
        150,
        pytest(
            "checkpoint/test_save.py::test_a_background_save_holds_the_step_at_which_it_began_and_reuses_its_buffer"
        ),
    ),
    Check("rollback", 200, pytest("callbacks/test_rollback.py", "callbacks/test_blame.py")),
    Check(
        "stuck_gpu",
        120,
        pytest("callbacks/test_watchdog_start_up.py::test_a_stuck_gpu_is_named_though_all_hosts_have_got_equally_far"),
        alone=True,
    ),
    Check("speed", 220, SPEED, small=["--tiny"], alone=True),
    Check("padded", 200, [*SPEED, "--workload=padded", *BEST], small=["--tiny"], alone=True),
    Check("packed", 200, [*SPEED, "--workload=packed", *BEST], small=["--tiny"], alone=True),
    Check(
        "float8_speed", 400, ["benchmarks/float8.py", "--rounds=2"], small=["--tiny"], alone=True, needs=("torchao",)
    ),
    Check(
        "qlora_speed", 400, ["benchmarks/qlora.py", "--rounds=2"], small=["--tiny"], alone=True, needs=("bitsandbytes",)
    ),
    Check("experts_speed", 220, ["-m", "benchmarks.experts", "layers", "--rounds=2"], small=["--tiny"], alone=True),
    Check("offload", 150, pytest("parallel/test_long_context.py")),
    Check("long", 220, ["benchmarks/long_context.py"], small=["--tiny"], alone=True),
]
