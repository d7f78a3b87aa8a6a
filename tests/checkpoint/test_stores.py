"""Checkpoints in an object store, and in a bucket that is mounted as a folder."""

import os
import signal
import sys
from collections import Counter as Tally
from contextlib import closing

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_safety import PreemptionCheckpoint, safety_callbacks
from lightning_safety.checkpoint.storage import drafts, folder
from lightning_safety.checkpoint.storage.manifest import MANIFEST, DamagedCheckpointError, Manifest
from lightning_safety.checkpoint.storage.paths import Url, locate, remove_tree
from lightning_safety.checkpoint.storage.shards import Shards
from lightning_safety.checkpoint.storage.streams import write_file
from tests.checkpoint.counter import Counter, fit, trainer
from tests.checkpoint.test_save import save_step, verified_step
from tests.support import ranks, s3, training


@pytest.fixture(params=["mount", "s3"])
def bucket(request, tmp_path):
    return str(tmp_path / "mount") if request.param == "mount" else request.getfixturevalue("store").url


def steps_in(root):
    """Of all that is there, so debris fails the test too."""
    return {path.name: verified_step(path) for path in locate(root).glob("*")}


def every_step(root, **options):
    return ModelCheckpoint(root, "{step}", every_n_train_steps=1, **options)


def train_and_resume(root, save_last, background):
    s3.mount(root)

    def run(steps, path, *callbacks):
        run = trainer(*callbacks, layout={"async_checkpoint": background}, max_steps=steps)
        return fit(run, path=path), training.state(run)

    run(2, "last", every_step(root, save_last=save_last))
    assert run(3, "last", every_step(root, save_last=save_last))[0] == 2
    start, resumed = run(4, f"{root}/last.ckpt")
    assert start == 3
    assert not training.differences(resumed, run(4, None)[1])
    assert steps_in(root) == {"last.ckpt": 3, "step=3.ckpt": 3}


@pytest.mark.parametrize(
    ("save_last", "background"),
    [("link", True), pytest.param(True, False, marks=pytest.mark.slow)],
    ids=["link-background", "copy-foreground"],
)
def test_a_run_keeps_its_checkpoints_in_a_bucket_and_resumes_from_the_last(bucket, save_last, background):
    ranks.run(2, train_and_resume, bucket, save_last, background)


def preempt_and_requeue(root, scratch, strategy):
    s3.mount(root)
    (scratch / "scontrol").write_text("#!/bin/sh\n")
    (scratch / "scontrol").chmod(0o755)

    def preempt_twice(root, number, path, plugins=list):
        for start in (0, 2):
            module = Counter(start + 2, lambda _: os.kill(os.getpid(), number))
            run = trainer(PreemptionCheckpoint(), default_root_dir=root, strategy=strategy, plugins=plugins())
            with pytest.raises(SystemExit):
                fit(run, module, path)
            assert module.first_step == start
        assert [path.name for path in locate(root).glob("checkpoints/*")] == ["last.ckpt"]

    preempt_twice(f"{root}/stopped", signal.SIGTERM, "last")
    os.environ |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    os.environ |= {"SLURM_NODEID": "0", "SLURM_LOCALID": "0", "PATH": f"{scratch}:{os.environ['PATH']}"}
    preempt_twice(root := f"{root}/slurm", signal.SIGUSR1, None, lambda: [SLURMEnvironment()])
    assert [path.name for path in locate(root).glob("hpc*")] == ["hpc_ckpt_2.ckpt"]
    if strategy is None:  # the next requeue is killed before its manifest
        write_file(drafts.Draft(locate(root) / "hpc_ckpt_3.ckpt").make_room() / "rank-0.pkl", b"half")
        assert fit(trainer(default_root_dir=root, plugins=[SLURMEnvironment()], max_steps=5), path=None) == 4


@pytest.mark.slow
def test_a_preempted_run_goes_on_from_a_bucket(bucket, tmp_path):
    ranks.run(1, preempt_and_requeue, bucket, tmp_path, None)


@pytest.mark.slow
def test_a_preempted_run_of_another_strategy_goes_on_from_a_store(store, tmp_path):
    ranks.run(1, preempt_and_requeue, store.url, tmp_path, "auto")


def stop_with_all_monitors(root):
    s3.mount(root)
    for start in (0, 3):  # a signal that one rank alone gets, after its forward, is shared in the next step
        module = Counter(start + 2, lambda _: training.rank() and os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            fit(trainer(*safety_callbacks(), default_root_dir=root, max_steps=9), module)
        assert module.first_step == start
    assert steps_in(f"{root}/checkpoints") == {"last.ckpt": 6}


@pytest.mark.slow
def test_all_monitors_work_with_a_bucket_as_the_default_root(bucket):
    ranks.run(2, stop_with_all_monitors, bucket)
    assert "://" in bucket or list(locate(bucket).glob("crash_reports/*/rank1.json"))


def take_over_from_another_strategy(root):
    fit(trainer(every_step(root, save_last=True), strategy="auto", max_steps=1))
    s3.mount(root)
    assert fit(trainer(every_step(root, save_last=True), max_steps=2)) == 1
    run = trainer(every_step(root, save_last=True), max_steps=3)
    assert fit(run, path=f"{root}/step=2.ckpt") == 2
    assert verified_step(locate(f"{root}/step=2.ckpt")) == 2, "the checkpoint that the user named is spared"
    assert verified_step(locate(run.checkpoint_callback.last_model_path)) == 3
    assert run.checkpoint_callback.last_model_path.endswith("/last.ckpt") == ("://" in root)
    if "://" not in root:
        with pytest.raises(OSError, match="A file has that name"):
            run.save_checkpoint(f"{root}/last.ckpt")
        assert torch.load(f"{root}/last.ckpt", weights_only=True)["global_step"] == 1


@pytest.mark.slow
def test_a_run_in_a_bucket_goes_on_from_the_file_of_another_strategy(bucket):
    ranks.run(1, take_over_from_another_strategy, bucket)


def train(root, steps, background=False):
    return fit(trainer(every_step(root, save_last=True), layout={"async_checkpoint": background}, max_steps=steps))


@pytest.mark.slow
def test_passing_errors_of_the_store_are_retried(store):
    asked = Tally()

    def fail_at_first(method, key):
        asked[method, key] += 1
        return {"PUT": 500, "GET": 503}.get(method) if "rank-0" in key and asked[method, key] == 1 else None

    store.before = fail_at_first
    ranks.run(1, train, store.url, 1)
    assert steps_in(store.url) == {"last.ckpt": 1, "step=1.ckpt": 1}
    assert {method for (method, key), count in asked.items() if "rank-0" in key and count > 1} >= {"PUT", "GET"}


@pytest.mark.slow
@pytest.mark.parametrize(("fatal", "background"), [("__1_0_0.distcp", False), (MANIFEST, True)])
def test_an_outage_in_a_save_is_the_error_of_all_ranks_and_loses_nothing(store, fatal, background):
    def go_down(method, key):
        if method == "PUT" and "step=2" in key and key.endswith(fatal):
            store.before = lambda *_: 403
            return 403
        return None

    store.before = go_down
    first, second = (outcome.error for outcome in ranks.launch(2, train, store.url, 2, background))
    assert first == second
    assert f"Could not save the checkpoint {store.url}/" in first

    first, second = (outcome.error for outcome in ranks.launch(2, train, store.url, 2))
    assert first == second
    assert first.startswith("OSError: Could not look for the checkpoint"), "it must not start afresh"

    store.before = lambda *_: None
    assert ranks.run(2, train, store.url, 2) == [1, 1]
    assert steps_in(store.url) == {"last.ckpt": 2, "step=2.ckpt": 2}


def start_in(url):
    for root, match in [
        (f"{url}-mistyped/run", "bucket does not exist. Check the URL"),
        (f"{url}/kept", "replace and delete"),
        ("memory://run", "Not every rank can see"),
    ]:
        with pytest.raises(ValueError, match=f"{root} cannot take checkpoints: .*{match}"):
            fit(run := trainer(ModelCheckpoint(root), max_steps=1), path=None)
        assert run.global_step == 0


@pytest.mark.slow
def test_a_store_that_cannot_take_checkpoints_is_refused_before_step_one(store):
    store.before = lambda method, key: 403 if method in ("DELETE", "POST") else None
    ranks.run(2, start_in, store.url)
    assert not locate(f"{store.url}-mistyped").exists()


def kill_at_the_worst_moments(root):
    s3.mount(root)
    path, link = root / "step.ckpt", root / "last.ckpt"
    save_step(path, 1)
    folder.link(link, path)
    save_step(path, 2)
    for emptied in (path, link):  # which is how a mount replaces a file
        (emptied / MANIFEST).write_bytes(b"")
        assert verified_step(link) == 2
    assert folder.is_linked(path)

    (path / MANIFEST).unlink()
    assert not drafts.is_unfinished(path)
    with closing(drafts.Draft(path)) as draft:
        draft.make_room()
        assert not drafts.is_unfinished(path)
    with pytest.raises(DamagedCheckpointError, match="is missing"):
        Manifest.of(path)
    assert list(path.glob("data-*/rank-0.pkl")), "data that have lost their manifest are not debris"


def test_an_emptied_manifest_is_read_from_its_copy_and_a_lost_one_is_damage(tmp_path):
    ranks.run(1, kill_at_the_worst_moments, tmp_path)


def test_another_machines_save_is_swept_only_after_a_long_silence_and_can_then_not_be_published(store, monkeypatch):
    path = locate(store.url) / "last.ckpt"
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another node")
        write_file((draft := drafts.Draft(path)).make_room() / "rank-0.pkl", b"slow")
    drafts.sweep(path.parent)
    assert drafts.is_unfinished(path)
    monkeypatch.setattr(drafts, "ABANDONED_AFTER", -60)
    drafts.sweep(path.parent)
    with pytest.raises(OSError, match="is not there"):
        draft.publish("{}", ["rank-0.pkl"])
    assert not list(path.parent.glob("*"))


def test_a_name_that_looks_like_a_pattern_removes_only_itself(store):
    root = locate(store.url)
    for name in ("run[1]", "run1"):
        write_file(root / name / "file", b"")
    remove_tree(root / "run[1]")
    assert list(root.glob("*/file")) == [root / "run1/file"]


def save_a_large_weight(url):
    module = Counter()
    module.large = torch.nn.Parameter(torch.arange(15e6), requires_grad=False)
    fit(run := trainer(max_steps=1), module, None)
    run.save_checkpoint(url)


@pytest.mark.slow
def test_a_file_that_is_uploaded_in_parts_reads_back(store):
    requests = []
    store.before = lambda method, key: requests.append(key)
    ranks.run(1, save_a_large_weight, path := f"{store.url}/run.ckpt")
    assert any("partNumber=1" in key for key in requests)
    assert verified_step(path := locate(path)) == 1
    assert Shards(path / Manifest.of(path).data).read("state_dict/large").equal(torch.arange(15e6))


def test_strings_become_places(tmp_path):
    assert locate(f"local://{tmp_path}/a") == locate(f"file://{tmp_path}/a") == tmp_path / "a"
    assert locate("memory://run//a/") / "../b/c" == Url("memory://run/b/c")


@pytest.mark.slow
def test_all_monitors_work_with_a_file_url_as_the_default_root(tmp_path):
    ranks.run(2, stop_with_all_monitors, f"file://{tmp_path}")
    assert list(tmp_path.glob("crash_reports/*/rank1.json"))


def train_in_file_urls(root):
    for start in (0, 1):
        assert fit(trainer(every_step(f"file://{root}/own", save_last="link"), max_steps=start + 1)) == start
        assert fit(trainer(every_step(None), default_root_dir=f"file://{root}", max_steps=start + 1)) == start
    assert steps_in(root / "own") == {"last.ckpt": 2, "step=2.ckpt": 2}
    assert steps_in(root / "checkpoints") == {"step=2.ckpt": 2}
    assert not locate("./file:").exists()


def test_a_file_url_means_the_folder_that_it_names(tmp_path):
    ranks.run(1, train_in_file_urls, tmp_path)


def build_a_callback_without_s3fs():
    sys.modules["s3fs"] = None
    with pytest.raises(ImportError, match="pip install s3fs"):
        ModelCheckpoint("s3://bucket/run")


def test_a_missing_library_is_named_with_its_pip_line():
    ranks.run(1, build_a_callback_without_s3fs)
