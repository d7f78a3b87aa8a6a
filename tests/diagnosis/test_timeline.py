import pytest

from tests.diagnosis.logs import CLOSED, TIME_LIMIT, out_of_memory, steps, summary, timeout, traceback, verdict

FIT_ENDED = "`Trainer.fit` stopped: `max_steps=4` reached.\n"
SCRIPT_ENDED = "Training finished at Sun Mar  2 10:31:00\n"
WANDB = "wandb: Run summary:\nwandb: train/global_step 5\nwandb: trainer/step 4\nwandb: train_runtime 61.2\n"
NATIVE_FAULT = "  what():  CUDA error: an illegal memory access was encountered\n"


def child_died(code):
    return f"[rank: 1] Child process with PID 812 terminated with code {code}. Forcefully terminating all others\n"


@pytest.mark.parametrize("after", [steps(5, 60), FIT_ENDED, "{'train_runtime': 61.2, 'epoch': 1.0}\n"])
@pytest.mark.parametrize("trouble", [traceback("OSError: bad image"), traceback(out_of_memory()), "step 4 loss nan\n"])
def test_a_run_that_went_on_is_healthy(trouble, after):
    assert verdict(steps(1, 4) + trouble + after) == []


@pytest.mark.parametrize("after", [steps(5, 8), SCRIPT_ENDED])
@pytest.mark.parametrize("trouble", ["OSError: bad image\n", out_of_memory() + "\n", "step 4 loss nan\n"])
def test_a_few_steps_outlive_an_error_without_a_traceback(trouble, after):
    assert verdict(steps(1, 4) + trouble + after) == []


@pytest.mark.parametrize("counter", ["iter {}: loss 1.2\n", "Iteration {}\n", "Batch {} Loss: 0.2\n", "\r|   | {}/? ["])
def test_steps_are_counted_whatever_they_are_called(counter):
    assert verdict(traceback("OSError: bad image") + "".join(map(counter.format, range(100)))) == []


@pytest.mark.parametrize("text", ["parameter {} has no gradient\n", "waiter {}\n", "mismatch {}\n"])
def test_other_numbers_are_not_steps(text):
    assert verdict(traceback("OSError: bad image") + "".join(map(text.format, range(100)))) == [("exception", [])]


@pytest.mark.parametrize("after", [SCRIPT_ENDED, steps(5, 10), WANDB])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [(traceback(out_of_memory()), "gpu_oom"), (traceback("EOFError"), "exception"), (NATIVE_FAULT, "cuda_fault")],
)
def test_late_output_does_not_erase_a_traceback(failure, cause, after):
    assert verdict(steps(1, 4) + failure + after) == [(cause, [])]


@pytest.mark.parametrize("after", [SCRIPT_ENDED, FIT_ENDED, steps(5, 8), steps(5, 500)])
@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (traceback(CLOSED, 1) + summary(0, -9), ("host_oom", [0])),
        ("Killed\n", ("host_oom", [])),
        (TIME_LIMIT, ("preempted", [])),
        (out_of_memory() + "\n" + summary(0, 1), ("gpu_oom", [])),
        ("in _flash_attn_backward\n" + NATIVE_FAULT + summary(0, -6), ("attention_overflow", [])),
    ],
)
def test_nothing_erases_a_death_or_what_came_before_the_launchers_summary(failure, expected, after):
    assert verdict(steps(1, 4) + failure + after) == [expected]


@pytest.mark.parametrize("between", [FIT_ENDED, steps(5, 500)])
def test_an_outlived_error_still_says_more_than_the_launchers_summary(between):
    assert verdict(traceback(out_of_memory()) + between + summary(0, 1)) == [("gpu_oom", [])]


def test_only_a_restart_that_ends_well_outlives_an_uncaught_error():
    crash = traceback(out_of_memory(), 1)
    assert verdict(crash + steps(0, 500) + FIT_ENDED) == []
    assert verdict(crash + FIT_ENDED) == verdict(crash + steps(0, 500) + SCRIPT_ENDED) == [("gpu_oom", [1])]


def test_of_two_failed_attempts_the_second_is_the_cause():
    assert verdict(traceback(out_of_memory(), 1) + summary(1, 1) + steps(0, 500) + TIME_LIMIT) == [("preempted", [])]
    assert verdict(TIME_LIMIT + steps(0, 500) + summary(1, -9) + TIME_LIMIT) == [("host_oom", [1])]


@pytest.mark.parametrize(
    "kill", ["Killed\n", "job.sh: line 1: 811 Killed  python train.py\n", "srun: task 1: Killed\n"]
)
def test_the_launchers_kill_after_a_failure_is_not_for_want_of_memory(kill):
    waiting = timeout(0) + timeout(2)
    assert verdict(waiting + kill) == verdict(waiting + child_died(-6) + kill) == [("hang", [1])]
    assert verdict(child_died(-6) + kill) == [("killed", [1])]
    assert verdict(child_died(-7) + kill) == [("shared_memory", [1])]
    assert verdict(child_died(-9) + kill) == [("host_oom", [1])]
    assert verdict(kill + waiting) == verdict(traceback(CLOSED, 0) + kill) == [("host_oom", [])]


@pytest.mark.parametrize("error", ["EOFError", "ConnectionRefusedError: [Errno 111] Connection refused"])
def test_a_lost_helper_process_follows_from_the_time_limit(error):
    assert verdict(TIME_LIMIT + traceback(error, 0)) == [("preempted", [])]
    assert verdict(traceback(error, 0) + TIME_LIMIT) == [("exception", [0])]


def test_gradients_that_stay_nan_are_a_failure_though_the_run_ends():
    def logged(norm, first, last):
        return "".join(f"{{'loss': 0.0, 'grad_norm': {norm}, 'epoch': 0.{n}}}\n" for n in range(first, last))

    end = "{'train_runtime': 61.2, 'epoch': 1.0}\n"
    assert verdict(logged(1.0, 1, 5) + logged("nan", 5, 30) + end) == [("non_finite", [])]
    assert verdict(logged("nan", 1, 5) + logged(1.0, 5, 30) + end) == []


def test_a_stall_that_passed_is_no_failure():
    assert verdict("Watchdog: no progress for 61 s; behind: rank 1\nWatchdog: rank 1 is moving again.\n") == []
