import pytest

from tests.integrations.nemo2 import job
from tests.support import ranks

ranks.SERVER.set_forkserver_preload([job.__name__, "tests.support.preload"])  # NeMo is slow to import


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    return job.write_assets(tmp_path_factory.mktemp("assets"))
