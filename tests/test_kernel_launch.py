"""Tests the CPU kernels' cache, and their use from several threads and after a fork."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import neuralkg_sf

_SETUP = """
import torch
from neuralkg_sf.ops.blend import blend
from neuralkg_sf.ops.compilation import get_compile_seconds

ones = torch.ones(3000, 64)

def check_kernel(value):
    for _ in range(20):
        assert blend(ones, value * ones, ones[:, :1]).mean() == value
"""

_THREADS_AND_FORK = """
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
import numba

with ThreadPoolExecutor(4) as pool:
    list(pool.map(check_kernel, range(4)))
check_kernel(1)
child = multiprocessing.get_context("fork").Process(target=check_kernel, args=(2,), daemon=True)
child.start()
child.join(60)
check_kernel(3)
print(child.exitcode, numba.threading_layer(), torch.get_num_threads(), numba.get_num_threads())
"""


def run_python(code, directory, **variables):
    arguments = [sys.executable, "-c", _SETUP + code]
    result = subprocess.run(
        arguments, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="Needs fork and GNU OpenMP.")
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_kernels_run_from_threads_and_after_fork(tmp_path, layer):
    variables = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "3", "OMP_NUM_THREADS": "2"}
    result = run_python(_THREADS_AND_FORK, tmp_path, OMP_WAIT_POLICY="passive", **variables)
    assert result.stdout.split() == ["0", layer, "2", "3"]


def test_kernel_recompiles_only_after_an_edit_to_a_helper_file(tmp_path):
    package = tmp_path / "neuralkg_sf"
    shutil.copytree(Path(neuralkg_sf.__file__).parent, package, ignore=lambda *_: ["__pycache__"])

    def is_compiled():
        code = "check_kernel(1); print(get_compile_seconds())"
        result = run_python(code, tmp_path, OMP_NUM_THREADS="1", NUMBA_CACHE_DIR="cache")
        notice_count = result.stderr.count("Compiling kernels")
        assert notice_count == (float(result.stdout) > 0)
        return notice_count == 1

    assert is_compiled()
    assert not is_compiled()
    with (package / "ops/cpu/simd.py").open("a") as file:
        file.write("# An edit.\n")
    assert is_compiled()
