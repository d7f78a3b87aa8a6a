"""The commands. Each imports its work when it runs, so that none waits for another's libraries."""

import io
import reprlib
import sys
import textwrap
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_safety.diagnosis.rendering import printable
from lightning_safety.preflight import limits

if TYPE_CHECKING:
    from lightning_safety.preflight.tuning import Tuning

PROGRAM = "lightning-safety"
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DTYPES = (*_SHORT_DTYPES.values(), *_SHORT_DTYPES)


def run_command(arguments: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on standard error: spell out what the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(arguments)
    except SystemExit as stop:  # how argparse ends after --help or a wrong call
        return int(stop.code or 0)
    try:
        return options.run(options)
    except (OSError, ValueError) as error:
        return _complain(error, status=2)


def _parser() -> ArgumentParser:
    parser = _OneLineParser(prog=PROGRAM, description="Tools for before and after a fine-tuning run.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[Namespace], int], summary: str) -> ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    check = command("check", _check, "Prove on CPU that a layout is exact for a model, from its config alone.")
    _add_model_and_layout(check)

    export = command("export", _export, "Turn a checkpoint into a folder that transformers or PEFT loads.")
    export.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder such as last.ckpt, or its URL")
    export.add_argument("out", metavar="OUT", help="a new or empty folder, or its URL")
    export.add_argument("--dtype", choices=DTYPES, metavar="NAME", help="cast to bfloat16, float16 or float32")
    export.add_argument("--merge", action="store_true", help="merge an adapter into its base, and write that model")

    logs = command("diagnose", _diagnose, "Name the root cause of a failed job, from its logs or its folder.")
    logs.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a log, a folder, or - for standard input")
    logs.add_argument("--json", action="store_true", help="print the findings as JSON")

    plan = command("plan", _plan, "Choose a layout that fits in memory, or check one, with no GPU and no weights.")
    job = plan.add_argument_group("job")
    job.add_argument("--devices", type=_ranks, required=True, metavar="N", help="GPUs in the whole job")
    job.add_argument("--gpu-memory", type=_amount, required=True, metavar="GIB", help="of each GPU")
    job.add_argument("--seq-length", type=_tokens, required=True, metavar="S", help="tokens in a row")
    job.add_argument(
        "--micro-batch-size", type=_rows, metavar="B", help="rows in one forward pass; without it, plan chooses"
    )
    job.add_argument("--devices-per-node", type=_ranks, default=8, metavar="N", help="by default 8")
    job.add_argument("--accumulate-grad-batches", type=_rows, default=1, metavar="N", help="as in the Trainer")
    job.add_argument("--precision", default="bf16-mixed", help="as in the Trainer; by default bf16-mixed")
    job.add_argument("--optimizer", choices=["adamw", "adamw-fused", "sgd"], default="adamw", help="by default adamw")
    _add_model_and_layout(plan)
    plan.add_argument("--json", action="store_true", help="answer in JSON")

    page = command("report", _report, "Write one HTML page that tells what happened in a run.")
    page.add_argument("folder", type=Path, metavar="RUN", help="the Trainer's default_root_dir")
    page.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default RUN/report.html")
    return parser


def _add_model_and_layout(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder with a config.json")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    layout = parser.add_argument_group("layout")
    for name, flag in limits.LAYOUT_FLAGS.items():
        if name.endswith("_size"):
            layout.add_argument(flag, dest=name, type=_ranks, metavar="N", help=name)
        else:
            layout.add_argument(flag, dest=name, action="store_true", help=f"{name}=True")
    layout.add_argument(limits.OFFLOAD_FLAG, action="store_true", help='activation_checkpointing="offload"')
    layout.add_argument("--lora-rank", type=_lora_rank, metavar="R", help="train LoRA on all linear layers")
    layout.add_argument(
        "--load-in-4bit", action="store_true", help=f"QLoRA, by default of rank {limits.USUAL_LORA_RANK}"
    )


def _layout(arguments: Namespace) -> dict[str, Any]:
    """The fields of ``Options`` that were given."""
    given = {name: value for name in limits.LAYOUT_FLAGS if (value := getattr(arguments, name))}
    return given | ({"activation_checkpointing": "offload"} if arguments.offload_activations else {})


def _tuning(arguments: Namespace) -> "Tuning":
    from lightning_safety.preflight.tuning import Tuning

    return Tuning(arguments.lora_rank).quantized() if arguments.load_in_4bit else Tuning(arguments.lora_rank)


def _check(arguments: Namespace) -> int:
    limits.read_local_config(arguments.model)  # a refusal need not wait for torch
    from lightning_safety.parallel.options import Options
    from lightning_safety.preflight.check import NotProved, check

    options = Options(**_layout(arguments))
    try:
        print(*check(arguments.model, options, _tuning(arguments), arguments.trust_remote_code), sep="\n")
    except NotProved as error:
        return _complain(error, status=1)
    return 0


def _export(arguments: Namespace) -> int:
    from lightning_safety.checkpoint.hf.export import export
    from lightning_safety.checkpoint.storage.manifest import DamagedCheckpointError

    try:
        export(
            arguments.checkpoint, arguments.out, _SHORT_DTYPES.get(arguments.dtype, arguments.dtype), arguments.merge
        )
    except DamagedCheckpointError as error:
        return _complain(error, status=1)
    except ImportError as error:  # of a store's library, or of PEFT
        return _complain(error, status=2)
    return 0


def _diagnose(arguments: Namespace) -> int:
    from lightning_safety.diagnosis.rendering import as_json, as_text
    from lightning_safety.diagnosis.sources import STANDARD_INPUT, diagnose
    from lightning_safety.report.summary import background

    if not arguments.paths and (sys.stdin.isatty() or not sys.stdin.buffer.peek(1)):  # type: ignore[union-attr]
        raise ValueError("diagnose needs a PATH, or a log on standard input.")
    findings = diagnose(arguments.paths or [STANDARD_INPUT], _remark)
    history = next(filter(None, map(background, arguments.paths)), [])
    print(as_json(findings) if arguments.json else as_text(findings, history))
    return 0 if findings else 1


def _plan(arguments: Namespace) -> int:
    limits.read_local_config(arguments.model)  # a refusal need not wait for torch
    from lightning_safety.parallel.options import Options
    from lightning_safety.preflight.memory.advice import check_layout, choose_layout
    from lightning_safety.preflight.memory.prediction import GIB, OPTIMIZERS, PlannedJob
    from lightning_safety.preflight.memory.report import as_json, as_text

    job = PlannedJob(
        Options(precision=arguments.precision),
        devices=arguments.devices,
        gpu_bytes=arguments.gpu_memory * GIB,
        rows=arguments.micro_batch_size or 1,
        length=arguments.seq_length,
        optimizer=OPTIMIZERS[arguments.optimizer],
        accumulates=arguments.accumulate_grad_batches > 1,
        devices_per_node=arguments.devices_per_node,
        tuning=_tuning(arguments),
    )
    if arguments.micro_batch_size:
        advice = check_layout(arguments.model, job.under(**_layout(arguments)), arguments.trust_remote_code)
    else:
        advice = choose_layout(arguments.model, job, _layout(arguments), arguments.trust_remote_code)
    print(as_json(advice) if arguments.json else as_text(advice))
    return 0 if advice.prediction.fits else 1


def _report(arguments: Namespace) -> int:
    from lightning_safety.report.page.html import write_page

    try:
        output, headline = write_page(arguments.folder, arguments.output)
    except ImportError as error:
        return _complain(error, status=2)
    print(printable(f"{headline} The report is {output}"))
    return 0


def _count(most: int, unit: str, text: str) -> int:
    with suppress(ValueError):
        if 1 <= int(text) <= most:
            return int(text)
    raise ArgumentTypeError(f"{reprlib.repr(text)} is not a whole number from 1 up to {most:,}{unit}")


_ranks = partial(_count, limits.MOST_DEVICES, " devices")
_rows = partial(_count, limits.MOST_ROWS, "")
_lora_rank = partial(_count, limits.HIGHEST_LORA_RANK, "")
_tokens = partial(_count, limits.LONGEST_ROW, " tokens")


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= limits.MOST_GIB:
            return float(text)
    raise ArgumentTypeError(f"{reprlib.repr(text)} is not a number of GiB above 0, up to {limits.MOST_GIB:,}")


def _remark(text: object) -> None:
    """One line on standard error. Paths and libraries' messages may hold anything, so control codes are spelled out."""
    print(f"{PROGRAM}: {printable(' '.join(str(text).split()))}", file=sys.stderr)


def _complain(reason: object, status: int) -> int:
    _remark(reason)
    return status


class _OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(_complain(f"{textwrap.shorten(message, 200)}. See '{self.prog} --help'.", status=2))
