"""Draw the manual's picture from the metrics of a run of examples/monitor_ddp.py.

python benchmarks/plot_monitors.py lightning_logs/version_0/metrics.csv docs/monitors.png
"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "grad/norm": "log",
    "grad/skipped_steps": "linear",
    "memory/host_growth_mib_per_step": "linear",
    "throughput/samples_per_sec": "linear",
}


def main(metrics: str, picture: str) -> None:
    with Path(metrics).open(newline="") as file:
        rows = list(csv.DictReader(file))
    figure, panels = plt.subplots(2, 2, figsize=(9, 4.4), sharex=True, layout="constrained")
    for panel, (key, scale) in zip(panels.flat, PANELS.items(), strict=True):
        steps, values = zip(*((int(row["step"]), float(row[key])) for row in rows if row[key]), strict=True)
        panel.plot(steps, values, linewidth=1.2)
        panel.set(title=key, yscale=scale)
        panel.spines[["top", "right"]].set_visible(False)
        if scale == "linear":
            panel.set_ylim(0, 1.15 * max(values))
    figure.supxlabel("step", fontsize="medium")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
