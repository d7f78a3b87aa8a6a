"""The answer of ``plan``, for people and for programs."""

import json
import textwrap
from typing import Any

from lightning_safety.parallel.options import Options
from lightning_safety.preflight.limits import LAYOUT_FLAGS, OFFLOAD_FLAG
from lightning_safety.preflight.memory.advice import Advice
from lightning_safety.preflight.memory.layouts import RULE
from lightning_safety.preflight.memory.prediction import GIB, PlannedJob, Prediction
from lightning_safety.preflight.tuning import Tuning

_RANKING = textwrap.fill(f"Ranked by {RULE}.", 100)


def as_json(advice: Advice) -> str:
    prediction = advice.prediction
    answer = {
        "fits": prediction.fits,
        **_layout(prediction),
        "host_loading_gib": _gib(advice.model.bytes * prediction.job.ranks_per_node),
        "breakdown": {purpose: _gib(size) for purpose, size in prediction.breakdown.items()},
        "attention_batch_limit": prediction.attention_rows,
        "assumptions": _assumptions(prediction.job),
        "largest_micro_batch_size": advice.largest_rows,
        "layouts": [_layout(offer.prediction) for offer in advice.offers],
        "ranking": RULE,
        "alternatives": [
            {"flags": _changes(other.job, prediction.job), "fits": other.fits} for other in advice.alternatives
        ],
        "cut_short": advice.cut_short or (advice.is_choice and not all(offer.is_largest for offer in advice.offers)),
    }
    return json.dumps(answer, indent=2)


def as_text(advice: Advice) -> str:
    prediction, job = advice.prediction, advice.prediction.job
    topology = job.options.topology(0, job.devices)
    table = prediction.breakdown | {
        "all tensors": prediction.peak,
        "CUDA, NCCL, allocator": job.overhead(prediction.peak),
        "needed": prediction.needed,
    }
    whose = "" if not advice.is_choice else ", for the best layout" if advice.offers else ", for the nearest miss"
    lines = [
        f"{advice.model.title}, {advice.model.parameters:,} weights; micro-batch {job.rows} x {job.length:,} tokens",
        f"{job.devices} x {job.gpu_bytes / GIB:g} GiB = data {topology.data_size} x context "
        f"{topology.context_size} x tensor {topology.tensor_size}"
        + f", experts shared out over {topology.expert_size}"
        * (topology.expert_size > 1),
        f"Assuming {', '.join(_assumptions(job))}.",
        "",
        f"Each GPU at its peak, in {prediction.phase}{whose} (GiB)",
        *(f"  {name:<22}{size / GIB:10,.2f}" for name, size in table.items()),
        "",
        f"Host: {prediction.host / GIB:,.1f} GiB on each {job.ranks_per_node}-GPU node, without data loaders. Loading "
        f"the whole model{', unquantized,' * job.tuning.in_4bit} on every rank takes "
        f"{advice.model.bytes * job.ranks_per_node / GIB:,.1f} GiB more at the start.",
        _attention(prediction),
        "",
        *(_choice(advice) if advice.is_choice else _verdict(advice)),
        *_alternatives(advice),
    ]
    return "\n".join(lines)


def _choice(advice: Advice) -> list[str]:
    if not advice.offers:
        nearest = " ".join(_flags(advice.prediction.job))
        start = "No layout that was tried fits" if advice.cut_short else "No layout fits"
        return [f"{start}, even with one row. The nearest miss is {nearest}: {_shortfall(advice.prediction)}."]
    start = "Layouts that fit, the best first:"
    if advice.alternatives or advice.cut_short:
        start = "No layout fits on the GPUs alone. With CPU offload these do, if the hosts have the memory:"
    lines = [start]
    for prediction, is_largest in advice.offers:
        rows = f"largest micro-batch {'' if is_largest else 'at least '}{prediction.job.rows}"
        lines += ["", f"  {_strategy(prediction.job.options)}", f"    {rows} ({_needs(prediction)})"]
        lines += [f"    {' '.join(flags)}"] if (flags := _flags(prediction.job)) else []
    return [*lines, "", _RANKING, "To prove that a layout is exact, give its flags to `lightning-safety check MODEL`."]


def _verdict(advice: Advice) -> list[str]:
    prediction = advice.prediction
    if prediction.fits:
        return [f"Fits, with {(prediction.job.gpu_bytes - prediction.needed) / GIB:,.1f} GiB to spare."]
    lines = [f"Does not fit: {_shortfall(prediction)}."]
    if advice.largest_rows:
        lines.append(f"The largest micro-batch that fits in this layout is {advice.largest_rows}.")
    else:
        lines.append("No micro-batch fits in this layout.")
    if not advice.offers:
        return [*lines, f"No layout {'that was tried ' * advice.cut_short}makes this micro-batch fit."]
    lines.append("Layouts in which this micro-batch fits, the best first:")
    for other, _ in advice.offers:
        lines += [f"  {' '.join(_flags(other.job))} ({_needs(other)})", f"    {_strategy(other.job.options)}"]
    return [*lines, _RANKING]


def _alternatives(advice: Advice) -> list[str]:
    job, lines = advice.prediction.job, list[str]()
    if advice.alternatives:
        lines += ["", f"Would another job fit{' without CPU offload' * bool(advice.offers)}?"]
    for other in advice.alternatives:
        if other.job.tuning == job.tuning:
            change = "More devices" if other.fits else f"As many as {other.job.devices:,} devices"
        else:
            change = "LoRA on a base in 4 bits" if other.job.tuning.in_4bit else "LoRA"
        answers = {
            True: f"yes, with {' '.join(_changes(other.job, job))}",
            False: "no",
            None: f"unknown. {textwrap.shorten(other.obstacle, 200)}",
        }
        lines.append(f"  {change}: {answers[other.fits]}")
    return lines + ["The search ran out of time. Narrow it with the layout flags."] * advice.cut_short


def _assumptions(job: PlannedJob) -> list[str]:
    accumulation = "gradient accumulation" if job.accumulates else "no gradient accumulation"
    weights = "all weights trained and none quantized"
    if job.tuning.lora_rank:
        base = "4 bits" if job.tuning.in_4bit else str(job.options.compute_dtype).split(".")[1]
        weights = f"LoRA of rank {job.tuning.lora_rank} on all linear layers of a base in {base}"
    rows = "full rows of text" + " (so padding_free has nothing to drop)" * job.options.padding_free
    return [job.options.precision, job.optimizer.title, accumulation, weights, rows]


def _attention(prediction: Prediction) -> str:
    rows, start = prediction.attention_rows, "Attention overflow limit:"
    if rows is None:
        return f"{start} none, since this model does not use the fused kernels."
    if rows == 0:
        return f"{start} one row is too long for the kernel's 32-bit index. Spread the heads over more ranks."
    return f"{start} {rows:,} rows a call. The strategy splits larger calls."


def _shortfall(prediction: Prediction) -> str:
    missing = (prediction.needed - prediction.job.gpu_bytes) / GIB
    return f"{missing:,.1f} GiB short" if missing > 0 else "attention overflows"


def _chosen(options: Options) -> dict[str, Any]:
    return {name: value for name in LAYOUT_FLAGS if (value := getattr(options, name)) != getattr(Options, name)}


def _strategy(options: Options) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in _chosen(options).items())
    return f"FSDP2SafeStrategy({arguments})".replace("'", '"')


def _flags(job: PlannedJob) -> list[str]:
    words = []
    for name, value in _chosen(job.options).items():
        flag = OFFLOAD_FLAG if value == "offload" else LAYOUT_FLAGS[name]
        words += [flag, str(value)] if name.endswith("_size") else [flag]
    return words + _tuning_flags(job.tuning)


def _tuning_flags(tuning: Tuning) -> list[str]:
    return ["--lora-rank", str(tuning.lora_rank)] * bool(tuning.lora_rank) + ["--load-in-4bit"] * tuning.in_4bit


def _changes(other: PlannedJob, job: PlannedJob) -> list[str]:
    return ["--devices", str(other.devices)] if other.tuning == job.tuning else _tuning_flags(other.tuning)


def _layout(prediction: Prediction) -> dict[str, Any]:
    job = prediction.job
    sizes = {"gpu_gib": prediction.peak, "gpu_needed_gib": prediction.needed, "host_gib": prediction.host}
    names = {"strategy": _strategy(job.options), "flags": _flags(job), "micro_batch_size": job.rows}
    return names | {key: _gib(size) for key, size in sizes.items()}


def _needs(prediction: Prediction) -> str:
    options = prediction.job.options
    offloads = options.cpu_offload or options.activation_checkpointing == "offload"
    host = f", and {prediction.host / GIB:,.0f} GiB on each host" * offloads
    return f"needs {prediction.needed / GIB:,.1f} GiB{host}"


def _gib(size: float) -> float:
    return round(size / GIB, 6)
