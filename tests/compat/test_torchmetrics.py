"""List states of different lengths. On a GPU, the metric stays on the host, as one in a callback does."""

import torch
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_safety.compat.torchmetrics import sync_uneven_lists
from tests.support import lines, ranks


def sync_a_metric_that_was_never_moved():
    torch.distributed.init_process_group("nccl" if ranks.ON_GPU else "gloo")
    sync_uneven_lists()
    scores, labels = torch.arange(8.0, device=ranks.DEVICE).sin().abs(), torch.arange(8, device=ranks.DEVICE) % 2
    for cut in (2, 3):
        metric, batches = BinaryAUROC(), list(zip(scores.split(2), labels.split(2), strict=True))
        for batch in batches[cut:] if lines.rank() else batches[:cut]:
            metric.update(*batch)
        torch.testing.assert_close(metric.compute(), binary_auroc(scores, labels))


def test_a_metric_outside_the_module_covers_all_ranks():
    ranks.run(2, sync_a_metric_that_was_never_moved)
