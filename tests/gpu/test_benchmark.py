"""All the logic of benchmarks/gpu.py. Its figures mean nothing here."""

import pytest

from tests.gpu.helpers import python


def rehearse(*flags):
    result = python("-m", "tests.gpu.tiny_benchmark", "--batch-size=2", "--seconds=0", *flags)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    return result.stdout, [x for x in lines if "| training" in x or "| sampling" in x]


@pytest.mark.gpu
def test_both_tiers_get_figures_and_a_profile():
    printed, rows = rehearse("--preset=small", "--no-compile")
    assert len(rows) == 4 * 3 and all(row.endswith("x |") for row in rows[:6]), printed
    assert "| to_tiles |" in printed and "| cuBLAS |" in printed
    assert "without CUDA graphs" not in printed
    # Twelve convolutions call `dense` too, which must not count again.
    assert "| conv | 12 |" in printed and "| dense | 11 |" in printed


@pytest.mark.gpu
def test_past_the_deadline_the_table_says_so():
    _, rows = rehearse("--max-minutes=0", "--no-compile")
    assert len(rows) == 4 * 6 and all("out of time" in row for row in rows)


@pytest.mark.peer
def test_pytorchs_side_gets_figures_on_the_cpu():
    code = """
from tests.gpu.tiny_benchmark import gpu
cases = [gpu.Case("cifar10", work, 2) for work in ("training", "sampling")]
for contender in (gpu.TF32, gpu.EAGER, gpu.COMPILED):
    results = {case: gpu.measure_peer(contender, case, 0, lambda: None) for case in cases}
    gpu.report(contender, results, results)
"""
    result = python("-c", code, TORCHDYNAMO_DISABLE=1)
    assert result.stdout.count("| 1.00x |") == 6, result.stderr
