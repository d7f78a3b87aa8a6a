"""The page, read back with an HTML parser."""

import os
import re
import signal
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from lightning.pytorch import Callback

from benchmarks.report import write_record
from lightning_safety import safety_callbacks
from lightning_safety.cli.commands import run_command
from lightning_safety.report.restarts import GAVE_UP
from lightning_safety.report.writing import FOLDER, VERSION, Writer
from tests.support import models, monitored, ranks

HOSTILE = '</pre></svg><script>alert("$\\frac{1}")</script><img src=x> & 模型'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self._open = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(text for tag, text in self.texts if tag != "style")
        self.headline = next(text for tag, text in self.texts if tag == "h1")

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open = tag

    def handle_data(self, text):
        self.texts += [(self._open, text)] if text.strip() else []


def page_of(root):
    assert run_command(["report", str(root)]) == 0
    return Page(root / "report.html")


def writer(root, attempt="1"):
    record = Writer(root / FOLDER / "run" / f"{attempt}.jsonl")
    record.event("start", 0, version=VERSION)
    return record


class Fate(Callback):
    """Writes the page during the run, plants a NaN, and ends the run."""

    def __init__(self, root, end):
        self.root, self.end = root, end

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            run_command(["report", str(self.root), "-o", str(self.root / "during" / "page.html")])
        if index == 5:
            self.end()

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 3:
            module.model.lm_head.weight.grad.fill_(float("nan"))


def crash():
    raise KeyError(HOSTILE)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fit(root, end):
    module = monitored.Tuned(monitored.batches(8))
    module.model = models.model("mixtral")
    callbacks = [*safety_callbacks(), Fate(root, end)]
    monitored.trainer("one_device", callbacks, default_root_dir=root, logger=False).fit(module)


def test_the_page_of_a_real_run_tells_that_it_runs_and_then_why_it_failed(tmp_path):
    ranks.launch(1, fit, tmp_path, crash)
    assert Page(tmp_path / "during" / "page.html").headline == "The run is under way, and has taken 2 steps."
    page = page_of(tmp_path)
    assert page.headline.startswith("The run failed at step 5")
    wanted = ["1 skipped step", "Loss", "Gradient norm", "layers.1", "Tokens per second", "Host memory in GiB"]
    wanted += ["Where the time went", "The load of the experts", "<script>alert(", "no checkpoint to resume from"]
    assert [text for text in wanted if text not in page.text] == []


def test_after_a_kill_the_record_is_read_up_to_the_cut(tmp_path):
    ranks.launch(1, fit, tmp_path, die)
    (record,) = tmp_path.glob(f"{FOLDER}/*/*.jsonl")
    with record.open("ab") as file:
        file.write(b'{"step":5,"time":17')
    page = page_of(tmp_path)
    assert re.match(r"The run (broke off|failed) at step 5\b", page.headline)
    assert "1 skipped step" in page.text


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    record = writer(root := tmp_path / "<b>run")
    record.values(0, {"loss": 1.0, f"grad/block_norm/{HOSTILE}": 1.0, "grad/block_norm/$\\x{$": 2.0})
    for kind in ("spike", "summary"):
        record.event(kind, 0, HOSTILE + "\x1b\udc80")
    record.event("end", 0, HOSTILE, outcome="exception")
    page = page_of(root)
    assert page.text.count(HOSTILE) == 3
    assert {"script", "img", "b", "link", "iframe"}.isdisjoint(tag for tag, _ in page.tags)
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name.endswith(("href", "src"))
    ]
    assert all(link.startswith(("#", "data:")) for link in links)


def test_a_spike_of_one_step_shows_among_many_and_the_page_does_not_grow(tmp_path):
    write_record(tmp_path, steps=20_000, spike=15_000)
    page = page_of(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 1e6
    strokes = next(path["d"] for tag, path in page.tags if tag == "path" and "0.55" in path.get("style", ""))
    x, y = np.array(re.findall(r"[ML] (\S+) (\S+)", strokes), float).T
    assert (x[y.argmin()] - x[0]) / (x[-1] - x[0]) == pytest.approx(0.75, abs=0.005)  # the highest point of the loss


@pytest.mark.parametrize(
    "figures", [None, {"loss": float("nan"), "grad/norm": float("inf")}, {"loss": -2, "seconds": 0}]
)
def test_a_run_with_next_to_nothing_on_record_has_a_page(tmp_path, figures):
    record = writer(tmp_path)
    if figures:
        record.values(0, figures)
    record.event("end", 0, "It could not go on.", outcome="exception")
    assert "It could not go on." in page_of(tmp_path).text


def test_the_rank_that_others_wait_for_is_named(tmp_path):
    record = writer(tmp_path)
    for step in range(10):
        rank, lag = (3, 0.4) if step < 8 else (1, 0.001)
        figures = {"slowest_rank": rank, "slowest_rank_lag_sec": lag, "step_time_sec": 1}
        record.values(step, {f"throughput/{name}": value for name, value in figures.items()})
    assert re.search(r"Usually for 3 80% of the logged steps 0.4 s a step$", page_of(tmp_path).text.strip())


@pytest.mark.parametrize("last", [0.8, 3.5])
def test_a_loss_that_ends_above_its_lowest_is_pointed_out(tmp_path, last):
    record = writer(tmp_path)
    for step, loss in enumerate([5.0] * 10 + [0.9] * 10 + [last] * 10):
        record.values(step, {"loss": loss, "time": step})
    record.event("end", 29, outcome="finished")
    page = page_of(tmp_path)
    assert f"The loss went from 5 to {last}." in page.text
    assert ("It was as low as 0.9 around step 14." in page.text) == (last > 1)
    assert (("header", {"class": "finished"}) in page.tags) == (last < 1)


def test_a_job_that_stopped_trying_is_told_by_its_last_failure(tmp_path):
    record = writer(tmp_path)
    record.values(164, {"time": 1.0})
    record.event("end", 164, "IndexError", outcome="exception")
    writer(tmp_path, "2").event("end", 0, outcome=GAVE_UP)
    page = page_of(tmp_path)
    assert page.headline.startswith("The run failed at step 165")
    assert "has stopped trying" in page.text
    assert "Attempt 2" not in page.text


def test_a_folder_without_a_record_and_a_missing_library_are_named(tmp_path, capsys, monkeypatch):
    assert run_command(["report", str(tmp_path)]) == 2
    assert "holds no record of a run" in capsys.readouterr().err
    writer(tmp_path)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert run_command(["report", str(tmp_path)]) == 2
    assert "pip install" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()
