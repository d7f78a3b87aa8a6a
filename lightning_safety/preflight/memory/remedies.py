"""What would make a job fit: fewer rows, or the cheapest changes of layout."""

from dataclasses import replace
from typing import Any

from lightning_safety.preflight.memory.prediction import PlannedJob, Prediction, Predictor

Change = tuple[str, Any]  # a field of ``Options``, and its new value

_MOST_LAYOUTS = 3
# Limits on the predictor's effort. A trace of a transformer takes about 3,000, and one of a recurrent model 20,000.
_ENOUGH_FOR_ALTERNATIVES = 25_000
_MOST_EFFORT = 45_000


def exhausted(predict: Predictor) -> bool:
    return predict.effort > _MOST_EFFORT


def largest_micro_batch(predict: Predictor, job: PlannedJob) -> int:
    """For a job that does not fit; 0 if no size does. Memory is nearly linear in the rows, so few traces find it."""
    low, high = predict(replace(job, rows=1)), predict(job)
    if not low.fits:
        return 0
    while (gap := high.job.rows - low.job.rows) > 1:
        # The peak is the largest of some linear functions, so it lies below the chord: this many rows fit.
        safe = low.job.rows + int(gap * (job.gpu_bytes - low.needed) / (high.needed - low.needed))
        if predict.effort > _ENOUGH_FOR_ALTERNATIVES:
            return safe
        middle = predict(replace(job, rows=max(safe, low.job.rows + 1)))
        low, high = (middle, high) if middle.fits else (low, middle)
    return low.job.rows


def cheapest_layouts(predict: Predictor, job: PlannedJob) -> list[Prediction]:
    """Layouts in which the job fits as it is. Each does without the dearest change of the one before."""
    ladder, found = _ladder(predict, job), list[Prediction]()
    while changes := _climb(predict, job, ladder):
        dearest = changes[-1]
        for change in reversed(changes[:-1]):
            fewer = [other for other in changes if other != change]
            if (prediction := _trial(predict, job, fewer)) and prediction.fits:
                changes = fewer
        found.append(predict(_changed(job, changes)))
        if len(found) == _MOST_LAYOUTS or predict.effort > _ENOUGH_FOR_ALTERNATIVES:
            break
        ladder = [change for change in ladder if not _is_like(change, dearest)]
    return found


def _is_like(change: Change, other: Change) -> bool:
    """The sizes of one split are alike, and the kinds of recomputation are not."""
    return change == other or (change[0] == other[0] and change[0].endswith("_size"))


def _ladder(predict: Predictor, job: PlannedJob) -> list[Change]:
    """Every change that saves memory, by what it costs in speed."""
    options = job.options
    split_sequence: Change = ("sequence_parallel", True)
    ladder = [
        ("fused_loss", True),
        split_sequence,
        ("activation_checkpointing", options.activation_checkpointing or True),
    ]
    for size in range(options.tensor_parallel_size + 1, job.ranks_per_node + 1):  # too much traffic to leave a node
        ladder += [("tensor_parallel_size", size), split_sequence]
    for doublings in range(1, job.devices.bit_length()):
        ladder.append(("context_parallel_size", options.context_parallel_size << doublings))
    ladder.append(("activation_checkpointing", "offload"))
    # The state is sharded over all ranks already. If that alone is too much, only offloading helps.
    smallest = predict(replace(job, rows=1))
    ladder.insert(0 if smallest.phase == "optimizer step" and not smallest.fits else len(ladder), ("cpu_offload", True))
    return ladder


def _climb(predict: Predictor, job: PlannedJob, ladder: list[Change]) -> list[Change]:
    """Add changes until the job fits. Returns none if it never does."""
    changes, reached = list[Change](), job
    for change in ladder:
        if (prediction := _trial(predict, job, [*changes, change])) and prediction.job != reached:
            changes, reached = [*changes, change], prediction.job
            if prediction.fits:
                return changes
    return []


def _trial(predict: Predictor, job: PlannedJob, changes: list[Change]) -> Prediction | None:
    """None for a layout that the strategy would refuse, and once the search has taken too long."""
    try:
        return None if exhausted(predict) else predict(_changed(job, changes))
    except ValueError:
        return None


def _changed(job: PlannedJob, changes: list[Change]) -> PlannedJob:
    return replace(job, options=replace(job.options, **dict(changes)))
