"""The two questions that ``plan`` answers: which layout to take, and whether a given one fits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from lightning_safety.preflight.limits import USUAL_LORA_RANK
from lightning_safety.preflight.memory.prediction import PlannedJob, Prediction, Predictor, predictor
from lightning_safety.preflight.memory.search import Offer, OutOfTime, Search
from lightning_safety.preflight.source import build_model, load_config, quietly
from lightning_safety.preflight.tuning import Tuning

_MOST_OFFERS = 3


@dataclass(frozen=True)
class ModelSize:
    title: str
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Alternative:
    """The job on more devices, or with LoRA or 4 bits."""

    job: PlannedJob
    fits: bool | None  # in any layout; None if that could not be found out
    obstacle: str = ""


@dataclass
class Advice:
    model: ModelSize
    prediction: Prediction  # of the given layout; or of the first offer, or else of the nearest miss
    is_choice: bool
    largest_rows: int | None = None
    offers: list[Offer] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)  # if the GPUs alone cannot hold the job
    cut_short: bool = False


def choose_layout(source: str, job: PlannedJob, held: Mapping[str, Any], trust_remote_code: bool = False) -> Advice:
    """The best layouts for a job of one row, each with its largest micro-batch. All have the options in ``held``."""
    with _opened(source, job, trust_remote_code) as (model, job, predict):
        search = Search(predict, held)
        advice = Advice(model, search.begin(job), is_choice=True)
        _gather(advice, search, job)
        advice.prediction = advice.offers[0].prediction if advice.offers else search.nearest_miss(job)
        advice.largest_rows = advice.prediction.job.rows if advice.offers else 0
    return advice


def check_layout(source: str, job: PlannedJob, trust_remote_code: bool = False) -> Advice:
    """Predict the job's memory and, if that is too much, look for what would fit."""
    with _opened(source, job, trust_remote_code) as (model, job, predict):
        advice = Advice(model, predict(job), is_choice=False)
        if advice.prediction.fits:
            return advice
        search, one_row = Search(predict, {}), predict(replace(job, rows=1))
        largest = search.with_most_rows(one_row, advice.prediction) if one_row.fits else None
        advice.largest_rows = largest.prediction.job.rows if largest else 0
        _gather(advice, search, job)
    return advice


@contextmanager
def _opened(source: str, job: PlannedJob, trust_remote_code: bool) -> Iterator[tuple[ModelSize, PlannedJob, Predictor]]:
    with quietly():
        model = build_model(load_config(source, trust_remote_code), trust_remote_code)
        weights = list(model.parameters())
        size = ModelSize(type(model).__name__, sum(w.numel() for w in weights), sum(w.nbytes for w in weights))
        with predictor(model) as predict:
            yield size, replace(job, tuning=job.tuning.for_config(model.config)), predict


def _gather(advice: Advice, search: Search, job: PlannedJob) -> None:
    """The time goes first to the best offer, then to alternatives if they are needed, and then to further offers."""
    offers = search.offers(job, chooses_rows=advice.is_choice)
    try:
        advice.offers.extend(islice(offers, 1))
        if all(offer.prediction.job.options.cpu_offload > search.must_offload(job) for offer in advice.offers):
            advice.alternatives.extend(_alternatives(search, job))
    except OutOfTime:
        advice.cut_short = True
    with suppress(OutOfTime):
        advice.offers.extend(islice(offers, _MOST_OFFERS - 1))


def _alternatives(search: Search, job: PlannedJob) -> Iterator[Alternative]:
    with suppress(ValueError):  # the model's code fails in a layout for more devices
        yield Alternative(*search.with_enough_devices(job))
    tunings = [] if job.tuning.lora_rank else [Tuning(USUAL_LORA_RANK)]
    tunings += [] if job.tuning.in_4bit else [job.tuning.quantized()]
    for other in (replace(job, tuning=tuning) for tuning in tunings):
        try:
            yield Alternative(other, search.fits_on_gpus(other))
        except ValueError as error:  # a library is missing, or the model cannot be tuned so
            yield Alternative(other, None, str(error))
