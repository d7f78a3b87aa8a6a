"""The answer of ``plan``, for people and for programs."""

import json
from dataclasses import dataclass, field

from lightning_safety.parallel.options import Options
from lightning_safety.preflight.limits import LAYOUT_FLAGS, OFFLOAD_FLAG
from lightning_safety.preflight.memory.prediction import GIB, PlannedJob, Prediction, predictor
from lightning_safety.preflight.memory.remedies import cheapest_layouts, exhausted, largest_micro_batch
from lightning_safety.preflight.source import build_model, load_config, quietly


@dataclass
class MemoryReport:
    title: str
    parameters: int
    loading: int  # the bytes that a node holds if each of its ranks loads the whole model
    prediction: Prediction
    largest_rows: int | None = None
    layouts: list[Prediction] = field(default_factory=list)
    cut_short: bool = False  # the search for layouts

    def as_json(self) -> str:
        prediction = self.prediction
        answer = {
            "fits": prediction.fits,
            **_sizes(prediction),
            "host_loading_gib": _gib(self.loading),
            "breakdown": {purpose: _gib(size) for purpose, size in prediction.breakdown.items()},
            "attention_batch_limit": prediction.attention_rows,
            "assumptions": _assumptions(prediction.job),
            "largest_micro_batch_size": self.largest_rows,
            "layouts": [{"flags": _flags(other.job.options), **_sizes(other)} for other in self.layouts],
        }
        return json.dumps(answer, indent=2)

    def as_text(self) -> str:
        prediction, job = self.prediction, self.prediction.job
        topology = job.options.topology(0, job.devices)
        table = prediction.breakdown | {
            "all tensors": prediction.peak,
            "CUDA, NCCL, allocator": prediction.overhead,
            "needed": prediction.needed,
        }
        lines = [
            f"{self.title}, {self.parameters:,} weights; micro-batch {job.rows} x {job.length:,} tokens",
            f"{job.devices} x {job.gpu_bytes / GIB:g} GiB = data {topology.data_size} x context "
            f"{topology.context_size} x tensor {topology.tensor_size}",
            f"Assuming {', '.join(_assumptions(job))}.",
            "",
            f"Each GPU at its peak, in {prediction.phase} (GiB)",
            *(f"  {name:<22}{size / GIB:10,.2f}" for name, size in table.items()),
            "",
            f"Host: {prediction.host / GIB:,.1f} GiB on each node of {job.ranks_per_node}, without data loaders. "
            f"Loading the whole model on every rank takes {self.loading / GIB:,.1f} GiB more at the start.",
            _attention(prediction),
            "",
            *self._verdict(),
        ]
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        spare = (self.prediction.job.gpu_bytes - self.prediction.needed) / GIB
        if self.prediction.fits:
            return [f"Fits, with {spare:,.1f} GiB to spare."]
        lines = [f"Does not fit: {-spare:,.1f} GiB short." if spare < 0 else "Does not fit: attention overflows."]
        if self.largest_rows:
            lines.append(f"The largest micro-batch that fits in this layout is {self.largest_rows}.")
        else:
            lines.append("No micro-batch fits in this layout.")
        if self.cut_short and not self.layouts:
            return [*lines, "The search found no other layout in its time. Try some with the layout flags."]
        if not self.layouts:
            return [*lines, "No layout makes this micro-batch fit. Use fewer or shorter rows, or more devices."]
        lines.append("Layouts in which this micro-batch fits, the fastest first:")
        return lines + [f"  {' '.join(_flags(other.job.options))} ({_needs(other)})" for other in self.layouts]


@quietly()
def plan(source: str, job: PlannedJob, trust_remote_code: bool = False) -> MemoryReport:
    """Predict the job's memory and, if that is too much, look for what would fit."""
    model = build_model(load_config(source, trust_remote_code), trust_remote_code)
    weights = list(model.parameters())
    sizes = sum(weight.numel() for weight in weights), sum(weight.nbytes for weight in weights) * job.ranks_per_node
    with predictor(model, job.devices) as predict:
        report = MemoryReport(type(model).__name__, *sizes, predict(job))
        if not report.prediction.fits:
            report.largest_rows, report.layouts = largest_micro_batch(predict, job), cheapest_layouts(predict, job)
            report.cut_short = exhausted(predict)
    return report


def _assumptions(job: PlannedJob) -> list[str]:
    accumulation = "gradient accumulation" if job.accumulates else "no gradient accumulation"
    weights = "all weights trained and none quantized"
    rows = "full rows of text" + " (so padding_free has nothing to drop)" * job.options.padding_free
    return [job.options.precision, job.optimizer.title, accumulation, weights, rows]


def _attention(prediction: Prediction) -> str:
    rows, start = prediction.attention_rows, "Attention overflow limit:"
    if rows is None:
        return f"{start} none, since this model does not use the fused kernels."
    if rows == 0:
        return f"{start} one row is too long for the kernel's 32-bit index. Spread the heads over more ranks."
    return f"{start} {rows:,} rows a call. The strategy splits larger calls."


def _flags(options: Options) -> list[str]:
    words = []
    for name, flag in LAYOUT_FLAGS.items():
        value = getattr(options, name)
        if value == "offload":
            words.append(OFFLOAD_FLAG)
        else:
            words += [flag] if value is True else [flag, str(value)] if value > 1 else []
    return words


def _sizes(prediction: Prediction) -> dict[str, float]:
    sizes = {"gpu_gib": prediction.peak, "gpu_needed_gib": prediction.needed, "host_gib": prediction.host}
    return {key: _gib(size) for key, size in sizes.items()}


def _needs(prediction: Prediction) -> str:
    options = prediction.job.options
    offloads = options.cpu_offload or options.activation_checkpointing == "offload"
    host = f", and {prediction.host / GIB:,.0f} GiB on each host" * offloads
    return f"needs {prediction.needed / GIB:,.1f} GiB{host}"


def _gib(size: float) -> float:
    return round(size / GIB, 6)
