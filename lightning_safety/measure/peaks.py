"""The peak speed of GPUs: dense 16-bit matrix products in TFLOP/s. Data sheets often give twice this, with sparsity."""

import re

# The first entry whose words are all in the device's name counts, so variants stand before their family.
PEAK_TFLOPS = {
    "GB300": 2500.0,  # nvidia.com/en-us/data-center/dgx-gb300
    "GB200": 2500.0,  # nvidia.com/en-us/data-center/dgx-gb200
    "B300": 2250.0,  # resources.nvidia.com/en-us-blackwell-architecture
    "B200": 2250.0,  # the same
    "H200 NVL": 835.0,  # nvidia.com/en-us/data-center/h200
    "H200": 989.0,  # the same
    "GH200": 989.0,  # an H100 SXM beside a Grace CPU
    "H100 NVL": 835.0,  # nvidia.com/en-us/data-center/h100
    "H100 PCIE": 756.0,  # resources.nvidia.com/en-us-tensor-core
    "H100": 989.0,  # the same
    "L40S": 362.0,  # resources.nvidia.com/en-us-l40s
    "L40": 181.0,  # NVIDIA's Ada GPU architecture white paper
    "L4": 121.0,  # the same
    "A100": 312.0,  # nvidia.com/en-us/data-center/a100
    "RTX A6000": 154.8,  # NVIDIA's RTX A6000 data sheet
    "A10": 125.0,  # NVIDIA's A10 data sheet
    "T4": 65.0,  # NVIDIA's T4 data sheet
    "V100S": 130.0,  # NVIDIA's V100 data sheet
    "V100 PCIE": 112.0,  # the same
    "V100": 125.0,  # the same
    "MI355X": 2500.0,  # amd.com/en/products/accelerators/instinct/mi350/mi355x.html
    "MI350X": 2300.0,  # amd.com/en/products/accelerators/instinct/mi350/mi350x.html
    "MI325X": 1300.0,  # amd.com/en/products/accelerators/instinct/mi300/mi325x.html
    "MI300X": 1300.0,  # amd.com/en/products/accelerators/instinct/mi300/mi300x.html
    "MI250X": 191.5,  # amd.com/en/products/accelerators/instinct/mi200/mi250x.html, for one of its two dies
}


def peak_tflops(device_name: str) -> float | None:
    """None for a device that is not in the table, and for a MIG slice of one that is."""
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    if "MIG" in words:
        return None
    return next((peak for name, peak in PEAK_TFLOPS.items() if words.issuperset(name.split())), None)
