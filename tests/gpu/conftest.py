"""`cupy` is the real thing on a machine with a GPU, and the stand-in elsewhere.

`stand_in` is always the stand-in, for tests that count waits or take memory away.
Either has a compiler only in tests marked `kernel`.
"""

import sys
from functools import cache

import pytest

from ddpm_np.io.errors import UserError
from ddpm_np.ops.device import PLAIN_SWITCH, find_cupy
from ddpm_np.ops.gpu import blas
from tests.gpu.stand_in.kernels import Compiler
from tests.gpu.stand_in.module import Cupy


@cache
def real_cupy():
    try:
        return find_cupy()
    except UserError:
        return None


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def no_switch(monkeypatch):
    monkeypatch.delenv(PLAIN_SWITCH, raising=False)


@pytest.fixture
def stand_in(request, monkeypatch):
    compiles = request.node.get_closest_marker("kernel")
    module = Cupy(request.getfixturevalue("compiler") if compiles else None)
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(blas, "load_library", lambda: module.cublas)
    return module


@pytest.fixture
def cupy(request):
    return real_cupy() or request.getfixturevalue("stand_in")
