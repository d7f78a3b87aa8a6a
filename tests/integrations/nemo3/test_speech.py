import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_safety.integrations.nemo import apply


@pytest.mark.usefixtures("entry_points")
def test_an_unchanged_script_logs_our_keys_with_the_switch(tmp_path):
    soundfile.write(tmp_path / "noise.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 16000)
    utterance = json.dumps({"audio_filepath": str(tmp_path / "noise.wav"), "duration": 0.5, "text": "a cab"})
    (tmp_path / "manifest.json").write_text(f"{utterance}\n" * 8)

    script = Path(__file__).with_name("speech.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, env=os.environ | {"LIGHTNING_SAFETY": "1"}, check=True)

    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert {"train_loss", "grad/norm", "memory/host_used_gib"} <= set(events.Tags()["scalars"])
    assert events.Scalars("throughput/samples")[-1].value == 8


def test_a_nemo_without_automodels_is_told_what_works():
    with pytest.raises(ImportError, match=r"nemo-toolkit 3\..* no automodel.*2\.3 to 2\.5.*LIGHTNING_SAFETY=1"):
        apply(object())
