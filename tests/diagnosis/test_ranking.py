import pytest

from tests.diagnosis.logs import (
    CLOSED,
    TIME_LIMIT,
    findings,
    out_of_memory,
    steps,
    summary,
    timeout,
    traceback,
    verdict,
)

FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered"


def test_the_root_cause_outranks_echoes_that_were_printed_first():
    log = traceback(CLOSED, 0) + timeout(2) + traceback("KeyError: 'labels'", 1) + summary(0, 1)
    assert verdict(log) == [("exception", [1])]
    assert findings(log)[0].evidence == "[rank1]: KeyError: 'labels'\nat train.py:31 in main"


def test_ranks_that_say_the_same_are_merged_whatever_their_numbers():
    log = "".join(traceback(f"ValueError: row {7 * rank} is empty", rank) for rank in (3, 0, 2))
    assert verdict(log + traceback("KeyError: 'labels'", 1)) == [("exception", [0, 2, 3]), ("exception", [1])]


def test_an_error_in_cleaning_up_is_not_a_second_finding():
    assert verdict(traceback(out_of_memory(), 0) + traceback(FAULT, 0) + summary(0, -11)) == [("gpu_oom", [0])]


def test_a_killed_rank_is_named_by_its_global_rank_though_the_others_blame_the_network():
    assert verdict(traceback(CLOSED, 0) + traceback(CLOSED, 2) + summary(9, -9)) == [("host_oom", [9])]


def test_a_kernels_assertion_explains_the_cuda_error_after_it():
    assertion = "Indexing.cu:1553: block: [4,0,0], thread: [7,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    log = assertion * 50 + traceback("RuntimeError: CUDA error: device-side assert triggered", 2) + summary(2, -6)
    assert verdict(log) == [("index_out_of_range", [2])]


def test_attentions_backward_is_blamed_only_together_with_a_fault():
    clue = "UserWarning: Error detected in ScaledDotProductFlashAttentionBackward0.\n"
    assert verdict(clue + traceback(FAULT, 0)) == [("attention_overflow", [0])]
    assert verdict(clue + traceback(out_of_memory(), 0)) == [("gpu_oom", [0])]
    assert verdict(clue) == []


def test_a_timeout_names_the_rank_that_did_not_time_out():
    waiting = timeout(0) + timeout(1) + timeout(2) + summary(0, -6)
    assert verdict("world_size: 4\n" + waiting) == [("hang", [3])]
    assert verdict("world_size: 64\n" + waiting) == [("hang", [])]


def test_timeouts_in_different_collectives_are_a_mismatch():
    assert verdict(timeout(0) + timeout(1, "BROADCAST")) == [("collective_mismatch", [0, 1])]


def test_the_time_limit_explains_only_what_comes_after_it():
    assert verdict(TIME_LIMIT + traceback(CLOSED, 1) + summary(0, -9)) == [("preempted", [])]
    assert verdict(timeout(0) + timeout(2) + TIME_LIMIT) == [("hang", [1])]
    assert verdict(traceback("KeyError: 'labels'", 1) + TIME_LIMIT) == [("exception", [1])]


def test_an_error_that_the_job_outlived_is_not_its_cause():
    log = traceback(out_of_memory()) + steps(1, 9) + traceback("KeyError: 'labels'", 1) + summary(1, 1)
    assert verdict(log) == [("exception", [1])]


def test_output_that_was_flushed_late_does_not_hide_the_error():
    assert verdict(traceback("KeyError: 'labels'") + steps(1, 9) + traceback(CLOSED))[0][0] == "exception"
    assert verdict(traceback("KeyError: 'labels'", 1) + steps(1, 99)) == [("exception", [1])]


def test_source_code_in_a_traceback_does_not_say_that_the_run_went_on():
    listing = '│   467 │   log.info("Training complete")\n│   468 │   step = 1\n│   469 │   step = 2\n'
    assert verdict(traceback(FAULT) + listing) == [("cuda_fault", [])]


def test_a_batch_skipped_on_one_rank_explains_the_timeout_of_the_others():
    log = steps(1, 4) + "[rank1]: WARNING CUDA out of memory, skipping this batch\n" + timeout(0)
    assert verdict(log) == [("gpu_oom", [1])]


@pytest.mark.parametrize(
    "mention",
    [
        "export TORCH_NCCL_ASYNC_ERROR_HANDLING=1\neval: word_error_rate=0.02 errors=0 nan_iterations: 0",
        "Tip: if you see CUDA out of memory, lower the batch size.",
        "Lower the batch size to avoid 'CUDA out of memory' errors.",
        "INFO sample 7: 'Why do I get RuntimeError: CUDA error: device-side assert triggered?'",
        "WARNING Retrying in 2s after ConnectionResetError: [Errno 104] Connection reset by peer",
        "Batch size 64 failed (CUDA out of memory), trying batch size 32",
        "[W302 10:00:00.1 socket.cpp:464] [c10d] failed to bind to [::]:29500 (errno: 98 - Address already in use).",
        "[rank0]:[W302 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer",
        "hub.py:9: UserWarning: Not enough disk space to cache the file, streaming it",
        "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
        "gpu7:811:811 [0] NCCL INFO NET/Plugin: Failed to find ncclNetPlugin, dlerror=libnccl-net.so",
        "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__>\n"
        + traceback("AssertionError: child"),
        "    except torch.OutOfMemoryError:",
        "No uncorrectable ECC error was found",
        "If you see this error: CUDA out of memory, lower the batch size.",
        "sample 7: 'Error: CUDA out of memory'",
        '    print("Error: CUDA out of memory")',
        "prediction: killed\nlabel: Killed",
        "[PAD]\nthe\nkilled\nriver",
        "[PAD]\nthe\nKilled\nriver",
        "MeanSquaredError: 0.0123\nCalibrationError: tensor(0.02)",
        '"State": {"Status": "exited", "OOMKilled": false, "ExitCode": 0}',
        "Summary: 0 errors, CUDA out of memory events: 0, NaN loss detected: false",
        "loss nan count: 0",
        "best_loss: inf",
        "val loss: inf -> 0.52",
        "Stopping early due to time limit",
        "ConnectionResetError(104, 'Connection reset by peer') thrown by the hub\nRetrying in 1s [Retry 1/5].",
    ],
)
def test_a_mention_is_no_failure_even_at_the_end_of_a_log(mention):
    assert verdict(steps(1, 4) + mention + "\n") == []


@pytest.mark.parametrize(
    "line",
    [
        "2025-03-02 10:00:01.1 | ERROR    | __main__:main:31 - Training failed with no checkpoint saved: {}",
        "ERROR text-generation worker died: {}",
        '{{"level":"ERROR","rank":3,"text":"{}"}}',
        "Error on sample 1234: {}",
        "Sample 1234 failed: {}",
        "ERROR step failed: OutOfMemoryError('{}')",
    ],
)
def test_a_reported_failure_is_no_mention_whatever_words_lead_to_it(line):
    assert verdict(steps(1, 4) + line.format("CUDA out of memory. Tried to allocate 2 GiB") + "\n") == [("gpu_oom", [])]


@pytest.mark.parametrize("name", ["ncclRemoteError", "ncclInternalError"])
def test_nccls_own_error_names_are_echoes(name):
    echo = traceback(f"torch.distributed.DistBackendError: NCCL error\n[rank1]: {name}: A call failed.", 1)
    assert verdict(echo + summary(0, -9)) == [("host_oom", [0])]
    assert verdict(echo + traceback("KeyError: 'labels'", 2)) == [("exception", [2])]
    assert verdict("NCCL WARN NET/IB : Got completion with error 12\n" + echo) == [("network", [])]


def test_a_loaders_timeout_is_a_stall_of_its_own_rank():
    log = traceback("_queue.Empty", 0) + traceback("RuntimeError: DataLoader timed out after 60 seconds", 0)
    assert verdict("world_size: 2\n" + log + timeout(1)) == [("hang", [0])]


def test_a_rank_that_was_terminated_first_outranks_the_others_echoes():
    assert verdict(traceback(CLOSED, 0) + summary(1, -15)) == [("preempted", [1])]


def test_a_bound_of_zero_is_not_a_count_of_zero():
    log = "Assertion `index out of bounds: 0 <= tmp4 < 32000` failed.\n" + traceback(FAULT, 1)
    assert verdict(log) == [("index_out_of_range", [1])]


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({}, "Fragmentation is not the cause: 512 MiB was asked for, and 21 MiB was reserved but unused"),
        ({"allocated": "66.00 GiB", "unused": "12.00 GiB"}, "Fragmentation matters"),
        ({"wanted": "20.00 GiB", "allocated": "66.00 GiB", "unused": "12.00 GiB"}, "Fragmentation is not the cause"),
        ({"wanted": "256.00 GiB"}, "larger than the whole GPU"),
        ({"allocated": "9.00 GiB"}, "70.1 GiB is held outside"),
    ],
)
def test_advice_on_gpu_memory_follows_the_logs_numbers(figures, expected):
    (finding,) = findings("micro_batch_size=8, sequence_length=2048\n" + traceback(out_of_memory(**figures), 0))
    assert expected in finding.advice
    assert ("expandable_segments" in finding.advice) == (expected == "Fragmentation matters")
    assert "8 x 2048 tokens" in finding.advice
