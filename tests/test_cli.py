import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_safety.cli import main, started_as_command
from lightning_safety.diagnosis import sources
from lightning_safety.diagnosis.records import Record
from tests.diagnosis.logs import CLOSED, out_of_memory, steps, traceback

ROOT = Path(__file__).parents[1]
PLAN = ["plan", "--devices=2", "--gpu-memory=80", "--micro-batch-size=1", "--seq-length=32"]
FAILED = steps(1, 4) + traceback(CLOSED, 0) + traceback(out_of_memory(), 1)


def python(*arguments, log="", **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run([sys.executable, *arguments], input=log, capture_output=True, text=True, env=environment)


def diagnose(capsys, *paths):
    status = main(["diagnose", *map(str, paths), "--json"])
    return status, [(found["cause"], found["ranks"]) for found in json.loads(capsys.readouterr().out)["findings"]]


@pytest.mark.parametrize("started_as", ["module", "script"])
def test_diagnose_reads_standard_input_without_importing_torch(started_as, tmp_path):
    script = tmp_path / "lightning-safety"  # as an installer writes it
    script.write_text("import sys\nfrom lightning_safety.cli import main\nsys.exit(main())\n")
    program = ["-m", "lightning_safety"] if started_as == "module" else [script]
    done = python("-X", "importtime", *program, "diagnose", "-", "--json", log=FAILED)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "lightning_safety.cli" in imported
    assert not imported & {"torch", "lightning", "transformers"}
    (finding,) = json.loads(done.stdout)["findings"]
    assert list(finding) == ["cause", "ranks", "evidence", "advice"]
    assert (finding["cause"], finding["ranks"]) == ("gpu_oom", [1])


@pytest.mark.parametrize(
    ("argv", "orig_argv"),
    [
        (["train.py", "lightning_safety"], ["python", "train.py", "lightning_safety"]),
        (["-m", "lightning_safety"], ["python", "-m", "trainer", "lightning_safety"]),
        (["-c"], ["python", "-c", "import lightning_safety"]),
        ([], []),
    ],
)
def test_other_programs_get_the_whole_package(argv, orig_argv, monkeypatch):
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(sys, "orig_argv", orig_argv)
    assert not started_as_command()


@pytest.mark.parametrize("arguments", [[], ["explode"], ["diagnose"], ["diagnose", "-x"], ["diagnose", "no\x1b[2Jne"]])
def test_a_wrong_call_gets_status_2_and_one_line(arguments):
    done = python("-m", "lightning_safety", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.removesuffix("\n").isprintable()


def test_accents_in_logs_records_and_names_are_spelled_out_in_an_ascii_locale(tmp_path):
    folder = tmp_path / os.fsdecode("données".encode())
    folder.mkdir()
    (folder / "job.log").write_text(traceback("KeyError: 'café'", 0), encoding="utf-8")
    Record(1, 2, "gpu7", 811, 0.0, errors=["ValueError: 数 \udce9"]).write(folder)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    done = python("-m", "lightning_safety", "diagnose", folder, **ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(words in done.stdout for words in (r"'caf\xe9'", r"\u6570 \udce9"))
    done = python("-m", "lightning_safety", "diagnose", folder / "absent", **ascii_only)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "layers", "cause"),
    [
        (["check"], 10**9, "layers from 1 up to 1,024"),
        (["check", "--tp-size", "9" * 5000], 2, "up to 16,384 devices"),
        (PLAN, 10**9, "layers from 1 up to 1,024"),
        ([*PLAN, f"--micro-batch-size={10**30}"], 2, "up to 1,048,576"),
        ([*PLAN, "--gpu-memory=1e300"], 2, "up to 1,000,000"),
    ],
)
def test_an_absurd_size_is_refused_in_one_short_line_before_torch_is_imported(arguments, layers, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
    done = python("-X", "importtime", "-m", "lightning_safety", *arguments, tmp_path)
    *imports, line = done.stderr.splitlines()
    assert not {entry.rpartition("|")[2].strip() for entry in imports} & {"torch", "transformers"}
    assert all(entry.startswith("import time:") for entry in imports)
    assert (done.returncode, cause in line, len(line.replace(str(tmp_path), "")) < 200) == (2, True, True)


def test_a_healthy_log_gets_status_1(tmp_path, capsys):
    (tmp_path / "job.log").write_text(steps(1, 9))
    assert diagnose(capsys, tmp_path) == (1, [])


def test_a_folders_logs_are_one_job_and_its_other_files_are_left_alone(tmp_path, capsys):
    (tmp_path / "attempt_0/2").mkdir(parents=True)
    (tmp_path / "attempt_0/2/stderr.log").write_text(traceback("KeyError: 'labels'"))
    (tmp_path / "rank_3.err.gz").write_bytes(gzip.compress(traceback("KeyError: 'labels'").encode()))
    (tmp_path / "slurm-4410.out").write_text(traceback(CLOSED, 0))
    for name in ("train.py", "data.jsonl", "model.safetensors", "core.811"):
        (tmp_path / name).write_text(traceback(out_of_memory()))
    assert diagnose(capsys, tmp_path) == (0, [("exception", [2, 3])])
    assert diagnose(capsys, tmp_path / "data.jsonl") == (0, [("gpu_oom", [])])


def test_logs_past_the_limit_are_refused_unread(tmp_path, capsys):
    with (tmp_path / "job.log").open("wb") as log:
        log.truncate(sources.MOST_BYTES + 1)
    assert main(["diagnose", str(tmp_path)]) == 2
    assert "more than 8 GiB" in capsys.readouterr().err


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MOST_BYTES", 10_000)
    (tmp_path / "job.log.gz").write_bytes(gzip.compress(b"." * 20_000))
    assert main(["diagnose", str(tmp_path)]) == 2
