"""Finding the best layouts that fit, their largest micro-batch, and what would fit if none does.

Whatever is offered has had its dry run. There is time for some twenty of those among hundreds of layouts, so a layout
is passed over if the dry run of another shows that it cannot fit, even if its further splits saved all that they could.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from math import floor, lcm
from typing import Any, NamedTuple

from lightning_safety.parallel.loss.logits import Unfusable
from lightning_safety.parallel.options import Options
from lightning_safety.preflight.limits import MOST_ROWS, fewest_ranks
from lightning_safety.preflight.memory.layouts import adds_to, cost, splits, thrift, with_savings
from lightning_safety.preflight.memory.prediction import PlannedJob, Prediction, Predictor

# In the predictor's effort, of which a transformer's dry run takes 5,000 to 15,000, and a recurrent model's 20,000.
_ENOUGH_FOR_ESSENTIALS = 65_000  # beyond it, no further offer is looked for, and no smaller number of devices
_MOST_EFFORT = 115_000
_MOST_DEVICES = 2**10  # that are suggested
_MOST_TOKENS_AT_FIRST = 2**17


class OutOfTime(Exception):
    """The predictor has spent its effort."""


class Offer(NamedTuple):
    prediction: Prediction
    is_largest: bool = False  # whether one more row is known not to fit


class Search:
    """``held`` are the fields of ``Options`` that may not change. A job's other options may only be added to."""

    def __init__(self, predict: Predictor, held: Mapping[str, Any]) -> None:
        self._predictor, self._held, self._can_fuse = predict, held, True

    def begin(self, job: PlannedJob) -> Prediction:
        """Run the best layout. If the job cannot run at all, that raises the reason as a ``ValueError``."""
        variants = self._variants(job)
        return self._predict(variants[0] if variants else job.under(**self._held))

    def offers(self, job: PlannedJob, chooses_rows: bool) -> Iterator[Offer]:
        """The layouts that fit, best first. One that only adds to an earlier one has to hold more rows than that."""
        found: list[PlannedJob] = []
        for other in self._variants(job):
            if found and not self._has_time_to_spare:
                return
            rows = max((each.rows + 1 for each in found if adds_to(other.options, each.options)), default=job.rows)
            if rows > (MOST_ROWS if chooses_rows else job.rows):
                continue
            if prediction := self._if_it_fits(replace(other, rows=rows)):
                if chooses_rows:
                    offer = self.with_most_rows(prediction)
                else:
                    offer = Offer(prediction if job.options.fused_loss else self._unfused_if_no_larger(prediction))
                found.append(offer.prediction.job)
                yield offer

    def nearest_miss(self, job: PlannedJob) -> Prediction:
        """For a job that fits in no layout."""
        with suppress(OutOfTime, ValueError):
            self._predict(min(reversed(self._variants(job)), key=self._at_least))
        misses = (known for known in self._predictor.known if replace(known.job, options=job.options) == job)
        return min(misses, key=lambda prediction: prediction.needed)

    def with_most_rows(self, low: Prediction, high: Prediction | None = None) -> Offer:
        """The largest micro-batch, from one that fits and perhaps one that does not."""
        last, before = low, high
        while low.job.rows + 1 < (limit := high.job.rows if high else MOST_ROWS + 1):
            rows = min(max(_rows_that_fill(last, before), low.job.rows + 1), limit - 1)
            try:
                last, before = self._predict(replace(low.job, rows=rows)), last
            except OutOfTime:
                return Offer(low)
            low, high = (last, high) if last.fits else (low, last)
        return Offer(low, is_largest=True)

    def must_offload(self, job: PlannedJob) -> bool:
        """Whether CPU offload is the user's own choice."""
        return self._held.get("cpu_offload", job.options.cpu_offload)

    def fits_on_gpus(self, job: PlannedJob, tries: int | None = None) -> bool:
        """Whether any layout fits without CPU offload. Those that need least come first, as each rules out others."""
        variants = [other for other in self._variants(job) if other.options.cpu_offload == self.must_offload(job)]
        variants.sort(key=lambda other: _likeliest_first(other.options))
        possible = (other for other in variants if self._at_least(other) <= job.gpu_bytes)
        outcomes: list[bool | ValueError] = []
        for other in islice(possible, tries):
            try:
                outcomes.append(self._predict(other).fits)
            except ValueError as error:  # the model's code fails in this layout
                outcomes.append(error)
            if outcomes[-1] is True:
                return True
        if outcomes and False not in outcomes and isinstance(failure := outcomes[0], ValueError):
            raise failure  # a job that cannot run must not pass for too large
        return False

    def with_enough_devices(self, job: PlannedJob) -> tuple[PlannedJob, bool]:
        """The job on few devices that hold it, or on the most that do not: a part of a node, or whole nodes."""
        node, group = job.devices_per_node, fewest_ranks({**vars(job.options), **self._held})
        counts = [n for n in range(job.devices + group, _MOST_DEVICES + 1, group) if n % node == 0 or node % n == 0]
        too_few = job
        for count in (n for n in counts if (n // lcm(group, min(n, node))).bit_count() == 1):  # these shard evenly
            if self.fits_on_gpus(enough := replace(job, devices=count)):
                break
            too_few = enough
        else:
            return too_few, False
        while self._has_time_to_spare and (between := [n for n in counts if too_few.devices < n < enough.devices]):
            middle = replace(job, devices=between[len(between) // 2])
            too_few, enough = (too_few, middle) if self.fits_on_gpus(middle, tries=2) else (middle, enough)
        return enough, True

    @property
    def _has_time_to_spare(self) -> bool:
        return self._predictor.effort < _ENOUGH_FOR_ESSENTIALS

    def _variants(self, job: PlannedJob) -> list[PlannedJob]:
        """The job in each layout that the strategy accepts, best first."""
        found = splits(job, self._held, self._predictor.heads, partial(self._allowed, job))
        layouts = (layout for options in found for layout in with_savings(options, self._held))
        return sorted((replace(job, options=layout) for layout in layouts), key=cost)

    def _allowed(self, job: PlannedJob, sizes: dict[str, int]) -> Options | None:
        """Sequence parallelism and the fused loss cost no speed, so they are on wherever they can be."""
        for sequence_parallel in (True, job.options.sequence_parallel):
            try:
                other = job.under(**{"sequence_parallel": sequence_parallel, "fused_loss": True, **sizes, **self._held})
            except ValueError:
                continue
            if self._predictor.accepts(other):
                return other.options
        return None

    def _unfused_if_no_larger(self, prediction: Prediction) -> Prediction:
        """The fused loss takes the logits from the user, so it has to be worth something."""
        with suppress(OutOfTime):
            plain = self._predict(prediction.job.under(fused_loss=False))
            if plain.fits and plain.peak <= 1.01 * prediction.peak:
                return plain
        return prediction

    def _if_it_fits(self, job: PlannedJob) -> Prediction | None:
        with suppress(ValueError):  # the model's code fails in this layout
            if self._at_least(job) <= job.gpu_bytes and (prediction := self._predict(job)).fits:
                return prediction
        return None

    def _at_least(self, job: PlannedJob) -> float:
        job = job if self._can_fuse else job.under(fused_loss=False)
        peak = max((_peak_from(known, job) for known in self._predictor.known), default=0)
        return peak + job.overhead(peak)

    def _predict(self, job: PlannedJob) -> Prediction:
        job = job if self._can_fuse else job.under(fused_loss=False)
        if self._predictor.effort > _MOST_EFFORT and all(known.job != job for known in self._predictor.known):
            raise OutOfTime
        try:
            return self._predictor(job)
        except Unfusable:  # which shows only when the model runs
            if "fused_loss" in self._held:
                raise
            self._can_fuse = False
            return self._predict(job)


def _peak_from(known: Prediction, job: PlannedJob) -> float:
    """What the job's tensors take at least, given another's: n times as many ranks save no more than (n - 1) / n."""
    if known.job.tuning != job.tuning:
        return 0
    new, old = job.options, known.job.options
    tensor = min(1, old.tensor_parallel_size / new.tensor_parallel_size)
    context = min(1, old.context_parallel_size / new.context_parallel_size)
    sequence = 1 / new.tensor_parallel_size if new.sequence_parallel > old.sequence_parallel else tensor
    experts = min(1, _holders_of_experts(old) / _holders_of_experts(new))  # whose gradients count as activations
    sends_no_tokens = new.expert_parallel_size == 1 < old.expert_parallel_size
    is_unlike = thrift(new) > thrift(old) or new.fused_loss > old.fused_loss or sends_no_tokens
    tokens = 0 if is_unlike else min(sequence * context * min(1, job.rows / known.job.rows), experts)
    is_sharded_alike = _shape_of_mesh(known.job) == _shape_of_mesh(job)  # if not, its shards may be more even
    shards = 0 if new.cpu_offload else 1 if is_sharded_alike else 1 / job.devices / known.share
    shares = {"activations": tokens, "logits": tokens, "buffers": min(tensor, experts)}
    moments = known.passes, known.update
    return max(sum(size * shares.get(purpose, shards) for purpose, size in moment.items()) for moment in moments)


def _shape_of_mesh(job: PlannedJob) -> tuple[int, ...]:
    return job.devices, job.options.tensor_parallel_size, job.options.expert_parallel_size


def _holders_of_experts(options: Options) -> int:
    return options.expert_parallel_size if options.expert_parallel_size > 1 else options.tensor_parallel_size


def _rows_that_fill(last: Prediction, before: Prediction | None) -> int:
    """A step of the secant method, since the peak of forward and backward is nearly linear in the rows."""
    job, peak = last.job, sum(last.passes.values())
    if before is None:  # a peak with few activations would suggest far too many rows, which take long to trace
        slope = (last.passes["activations"] + last.passes["logits"]) / job.rows
        most = max(2 * job.rows, _MOST_TOKENS_AT_FIRST // job.length)
    else:
        slope, most = (sum(before.passes.values()) - peak) / (before.job.rows - job.rows), MOST_ROWS
    return min(floor(job.rows + (job.largest_peak - peak) / slope), most) if slope > 0 else 2 * job.rows


def _likeliest_first(options: Options) -> tuple[int, ...]:
    order = (True, "offload", False)  # a dry run with offloading takes twice as long
    sizes = options.tensor_parallel_size, options.context_parallel_size, options.expert_parallel_size
    return order.index(options.activation_checkpointing), *(-size for size in sizes)
