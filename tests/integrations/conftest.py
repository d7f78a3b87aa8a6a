import importlib.metadata
import os

import pytest

from tests.support.ranks import ROOT

try:
    import tomllib
except ModuleNotFoundError:  # Python 3.10, where pytest brings tomli
    import tomli as tomllib

NEMO = next((found.version for found in importlib.metadata.distributions(name="nemo-toolkit")), "none")
NEEDS = {"nemo2": "2.", "nemo3": "3.", "test_without_nemo.py": "none"}
collect_ignore = [tests for tests, version in NEEDS.items() if not NEMO.startswith(version)]

os.environ["WANDB_MODE"] = "disabled"


@pytest.fixture
def entry_points(tmp_path_factory, monkeypatch):
    """The entry points in pyproject.toml as it is now, whether or not the package is installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    site = tmp_path_factory.mktemp("site")
    record = site / f"lightning_safety-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
