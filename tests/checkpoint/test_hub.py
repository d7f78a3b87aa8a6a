import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from lightning_safety import from_pretrained
from lightning_safety.checkpoint.hf.hub import _Repository
from lightning_safety.checkpoint.hf.pretrained import streaming
from tests.support import hub, models, ranks

NAME = "org/model"


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("commit") for _ in range(2)]
    for seed, folder in enumerate(folders):
        models.model(seed=seed).save_pretrained(folder, max_shard_size="40KB")
    return folders


@pytest.fixture
def server(commits, monkeypatch):
    with hub.serving(*commits) as server:
        hub.use(server.url, monkeypatch.setattr)
        yield server


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the library's, between its attempts


def last_weight(cache, name=NAME, **options):
    with streaming():
        return from_pretrained(name, cache_dir=cache, **options).model.norm.weight.read().tolist()


def first_commits_weight():
    return models.model(seed=0).model.norm.weight.tolist()


def load_on_two_nodes(url, folder):
    hub.use(url)
    dist.init_process_group("gloo")
    weight = last_weight(folder / f"node{dist.get_rank() // 2}")
    dist.barrier()
    return weight


def test_a_job_reads_one_commit_and_each_cache_fetches_a_file_once(server, commits, tmp_path):
    assert ranks.run(4, load_on_two_nodes, server.url, tmp_path) == [first_commits_weight()] * 4
    assert sum(revision == "main" for _, revision, _ in server.requests) == 1
    shards = {path.name for path in commits[0].glob("*.safetensors")}
    counts = Counter((method, file) for method, _, file in server.requests if file in shards)
    assert len(shards) > 1
    assert counts == {(method, file): 2 for method in ("HEAD", "GET") for file in shards}
    for node in ("node0", "node1"):
        assert last_weight(tmp_path / node, local_files_only=True) == first_commits_weight()


def load_before_there_is_a_group(url, port, folder):
    hub.use(url)
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port))
    if os.environ["RANK"] == "0":
        return None
    return from_pretrained(NAME, cache_dir=folder / os.environ["RANK"]).model.norm.weight.tolist()


def test_under_torchrun_some_ranks_may_load_before_there_is_a_process_group(server, tmp_path):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True)
    weights = ranks.run(3, load_before_there_is_a_group, server.url, agent.port, tmp_path)
    assert weights == [None, first_commits_weight(), first_commits_weight()]


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(("file", "status"), [("config.json", 503), ("model.safetensors", 429), ("00002-of", 500)])
def test_a_failed_request_is_a_network_error_and_not_a_missing_file(server, file, status, tmp_path):
    server.failing = {file: status}
    with pytest.raises(ConnectionError, match=f"Could not fetch .*{file}.* from the Hub .*{status}.*HF_HUB_OFFLINE"):
        last_weight(tmp_path)


@pytest.mark.usefixtures("no_pauses")
def test_a_cached_model_loads_while_the_hub_is_down(server, tmp_path):
    last_weight(tmp_path)
    shutil.rmtree(tmp_path / "models--org--model/.no_exist")  # `hf download` leaves no such notes
    server.failing = {"": 503}
    assert last_weight(tmp_path) == first_commits_weight()


def test_a_cached_model_loads_without_the_token_that_fetched_it(server, tmp_path):
    last_weight(tmp_path)
    shutil.rmtree(tmp_path / "models--org--model/.no_exist")
    next(tmp_path.glob("*/snapshots/*/generation_config.json")).unlink()
    server.failing = {"": 401}
    assert last_weight(tmp_path) == first_commits_weight()


@pytest.mark.usefixtures("no_pauses")
def test_ranks_do_not_queue_for_a_file_that_the_hub_does_not_answer_for(server, tmp_path, monkeypatch):
    last_weight(tmp_path)
    shutil.rmtree(tmp_path / "models--org--model/.no_exist")
    server.failing = {"": 503}
    monkeypatch.setattr("lightning_safety.checkpoint.hf.hub.TURN_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as rank, _Repository(NAME, {"cache_dir": tmp_path})._lock("adapter_config.json"):
        assert rank.submit(last_weight, tmp_path).result(20) == first_commits_weight()


def load_twice(url, folder):
    hub.use(url)
    dist.init_process_group("gloo")
    before = last_weight(folder)
    dist.barrier()
    after = last_weight(folder)
    dist.barrier()
    return before, after


def test_a_commit_that_is_pushed_during_the_job_is_read_by_the_next_call(server, tmp_path):
    weights = tuple(models.model(seed=seed).model.norm.weight.tolist() for seed in range(2))
    assert ranks.run(2, load_twice, server.url, tmp_path) == [weights] * 2


def test_a_commit_that_the_user_names_is_kept(server, tmp_path):
    weight = last_weight(tmp_path, revision=list(server.commits)[1])
    assert torch.equal(torch.tensor(weight), models.model(seed=1).model.norm.weight)
    server.requests.clear()
    last_weight(tmp_path, revision=list(server.commits)[1])
    assert not server.requests


@pytest.mark.usefixtures("server")
def test_a_wrong_name_is_not_blamed_on_the_network(tmp_path):
    with pytest.raises(OSError, match="not a valid model identifier"):
        last_weight(tmp_path, "org/other")
