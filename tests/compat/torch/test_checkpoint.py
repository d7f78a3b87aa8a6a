import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_safety.checkpoint.storage import pickles, shards
from lightning_safety.checkpoint.storage.manifest import fingerprint
from lightning_safety.compat.torch.checkpoint import local_region
from lightning_safety.distributed.host_group import HostGroup
from tests.support import ranks


def write_uneven_shards(folder):
    dist.init_process_group("gloo")
    whole = torch.arange(15.0).view(3, 5)
    tensors = {str(dim): distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(dim)]) for dim in (0, 1)}
    assert all(whole[local_region(tensor)].equal(tensor.to_local()) for tensor in tensors.values())
    shards.FILE_BYTES = 1
    return shards.write_shards(folder, tensors, HostGroup(lane="checkpoint"))


def test_a_plan_is_written_in_parts_whose_files_are_known_and_whose_index_is_plain_data(tmp_path):
    first, second = ranks.run(2, write_uneven_shards, tmp_path)
    assert (len(first), len(second)) == (3, 2)
    assert first | second == {file.name: fingerprint(file) for file in tmp_path.iterdir()}
    assert shards.Shards(tmp_path).read("1").equal(torch.arange(15.0).view(3, 5))
    dcp.load(read := {"0": torch.empty(3, 5)}, checkpoint_id=tmp_path, no_dist=True)
    assert read["0"].equal(torch.arange(15.0).view(3, 5))


def test_pickled_tensors_name_only_what_is_listed():
    values = [torch.ones(2, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(1)), torch.get_rng_state()]
    torch.testing.assert_close(pickles.load(io.BytesIO(pickles.dumps(values))), values)
