import re

import pytest

from ddpm_np.app.device import PLAIN_SWITCH, find_cupy

FALLBACK = r"Skipped |without CUDA graphs|Out of GPU memory|Using (plain|NumPy|the plain)"


@pytest.fixture(autouse=True)
def no_switch(monkeypatch):
    monkeypatch.delenv(PLAIN_SWITCH, raising=False)


@pytest.fixture
def cupy(capsys):
    """Fails without a device, and after any fallback that the test has not read from `capsys`."""
    yield find_cupy()
    said = "".join(capsys.readouterr())
    assert not re.search(FALLBACK, said), said
