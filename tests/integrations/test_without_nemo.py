import pytest

from lightning_safety.integrations.nemo import apply


def test_a_missing_nemo_is_told_what_to_install():
    with pytest.raises(ImportError, match=r"NeMo is not installed.*2\.3 to 2\.5.*`nemo` extra"):
        apply(object())
