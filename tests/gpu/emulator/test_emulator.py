"""Tests the emulator itself: DIR/bin/run python -m pytest -m gpu tests/gpu/emulator"""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.gpu.emulator.counters import Counters, counters

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("CUDA_ON_CPU_HOME" not in os.environ, reason="needs the emulated device"),
]

MIB = 2**20
EXPRESSIONS = [
    "xp.exp(x) + xp.log1p(abs(y)) * xp.tanh(x) - xp.cos(1e6 * x) + abs(x) ** y",
    "(x * 300).astype('int64') // 7 + (y * 99).astype('int32') % 5",
    "(abs(x * 1e4).astype('uint64') * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(41))",
    "xp.where(x > y, x, xp.rint(y)).astype('float16')[::-1, xp.arange(5) * 3]",
    "x.sum(0)[:9] + y.max(1) + x.mean() + (x > 0).sum() + xp.argmax(y, 1)",
    "(x @ y.T) @ xp.stack([x, y]) + xp.concatenate([x[:4], y[4:]])",
]


@pytest.fixture
def cupy():
    import cupy

    gc.collect()  # or an earlier test's memory might be freed while this one counts
    return cupy


def since(before):
    return Counters(*(now - then for now, then in zip(counters(), before, strict=True)))


def error_of(code, **variables):
    """In a process of its own, because a fault spoils the device for good."""
    command = [sys.executable, "-c", f"import cupy; {code}"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode
    return result.stderr


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_agrees_with_numpy(cupy, expression, dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 9, 300)).astype(dtype)
    found = eval(expression, {"np": np, "xp": cupy, "x": cupy.array(x), "y": cupy.array(y)}).get()
    expected = eval(expression, {"np": np, "xp": np, "x": x, "y": y})
    limit = 1000 * np.finfo(dtype).eps
    np.testing.assert_allclose(found, expected, rtol=limit, atol=10 * limit)


def test_a_graph_runs_only_when_launched(cupy):
    x = cupy.zeros(3)
    before = counters()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        x += 2
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
    counted = since(before)
    assert (counted.captures, counted.replays, counted.operations, counted.waits) == (1, 2, 2, 0)
    assert x.tolist() == [4, 4, 4]


def test_a_wait_spoils_a_capture(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for call in (stream.synchronize, stream.end_capture):
            with pytest.raises(RuntimeError, match="StreamCapture"):
                call()


@pytest.mark.parametrize(
    "body, error",
    [
        ("x[1000] = 1;", "IllegalAddress"),
        ("*(float4*)(x + 1) = {};", "MisalignedAddress"),
        ('asm("pmevent 1;");', "NotImplementedError"),
    ],
)
def test_faults(body, error):
    source = f'extern "C" __global__ void f(float* x) {{ {body} }}'
    launch = f"cupy.RawKernel({source!r}, 'f')((1,), (1,), (x,))"
    assert error in error_of(f"x = cupy.empty(8); {launch}; x.get()")


def test_nvrtc_refuses_a_card_older_than_a_t4():
    error = error_of("cupy.arange(3)", CUDA_ON_CPU_ARCH="70")
    assert "CompileException: nvrtc: error: invalid value for --gpu-architecture" in error


@pytest.mark.parametrize(
    "statement, waits",
    [
        ("x += 1", 0),
        ("event.done", 0),
        ("stream.done", 0),
        ("event.synchronize()", 1),
        ("stream.synchronize()", 1),
        ("x.device.synchronize()", 1),
        ("x.data.copy_from_device(x.data, 8)", 0),
        ("x.data.copy_from_host(pinned.ctypes.data, 8)", 1),
        ("x.set(pinned, stream)", 0),
        ("x.set(pageable, stream)", 1),
        ("x[:8].set(pageable[:8], stream)", 0),
        ("x.get(out=pinned, blocking=False)", 0),
        ("x.get(out=pageable, blocking=False)", 1),
        ("x.get()", 2),  # a copy to pageable memory, and then CuPy waits for the stream
    ],
)
def test_waits(cupy, statement, waits):
    stream = cupy.cuda.Stream()
    names = {"x": cupy.zeros(MIB, "uint8"), "stream": stream, "event": stream.record()}
    names["pageable"] = np.zeros(MIB, "uint8")
    names["pinned"] = np.frombuffer(cupy.cuda.alloc_pinned_memory(MIB), "uint8", MIB)
    before = counters()
    exec(statement, names)
    assert since(before).waits == waits


def test_memory_is_counted_until_it_is_freed(cupy):
    runtime = cupy.cuda.runtime
    before = counters()
    size = before.peak_device_bytes + MIB
    device, host = runtime.malloc(size), runtime.hostAlloc(MIB, 0)
    held = since(before)
    assert (held.device_bytes, held.pinned_bytes, held.allocations, held.waits) == (size, MIB, 1, 0)
    runtime.free(device)
    runtime.freeHost(host)
    left = since(before)
    assert (left.device_bytes, left.pinned_bytes, left.waits) == (0, 0, 2)
    assert counters().peak_device_bytes == before.device_bytes + size


def test_a_module_is_counted_once(cupy):
    kernel = cupy.RawKernel('extern "C" __global__ void counted() {}', "counted")
    before = counters()
    for _ in range(3):
        kernel((1,), (1,), ())
    assert (since(before).modules, since(before).operations) == (1, 3)
