"""Compiles the Triton kernels at the shipped recipes' sizes, and reports register spills.

    python scripts/compile_kernels.py [--capabilities 80 90]

It needs no GPU. The exit status is 1 if any kernel spills.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import.

import torch
import triton
from triton.backends.compiler import GPUTarget

from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.ops import backend
from neuralkg_sf.ops.gpu import receptive_field as gpu_planner
from neuralkg_sf.ops.receptive_field import plan_subgraphs
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.options import resolve_options

CONFIG_DIRECTORY = Path(__file__).parent.parent / "config"
_KERNEL_RUN = triton.JITFunction.run


def list_recipes() -> Iterator[dict[str, Any]]:
    """Yield the options of each link-prediction recipe, and each model's defaults."""
    for dataset in ("WN18RR", "FB15K237"):
        yield from map(read_yaml, sorted(CONFIG_DIRECTORY.glob(f"**/{dataset}/*.yaml")))
    yield from ({"model_name": name} for name in ("RGCN", "CompGCN", "NBFNet"))
    yield {"model_name": "NBFNet", "precision": "bf16"}


def plan_with_reference(compile_planner: Any, *arguments: Any) -> Any:
    """The kernels do not run, so the reference must supply the plan that later ones read."""
    compile_planner(*arguments)
    with backend.use_backend("torch"):
        return plan_subgraphs(*arguments)


def compile_kernels(capability: int) -> list[Any]:
    """Return the kernels that one training step of each recipe launches, compiled."""
    compiled: dict[str, Any] = {}

    def compile_only(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        binary = _KERNEL_RUN(kernel, *arguments, **keywords | {"warmup": True})
        binary.label = f"{kernel.module.rpartition('.')[2]}.{binary.name}"
        compiled[binary.hash] = binary

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache for each device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    dataset = build_demo_dataset()
    planner = partial(plan_with_reference, gpu_planner.plan_subgraphs)
    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "run", compile_only))
        stack.enter_context(patch.object(gpu_planner, "plan_subgraphs", planner))
        stack.enter_context(patch.object(backend, "_is_gpu", lambda _: True))
        stack.enter_context(patch.object(backend, "passes_triton_check", lambda _: True))
        stack.enter_context(patch("neuralkg_sf.ops.gpu.aggregate_project._find_hubs", find_hub))
        for options in list_recipes():
            config = resolve_options(options, {"train_bs": 16, "num_neg": 16})
            task: Any = build_task(config, dataset, torch.device("cpu"))
            task.training_step().backward()
    return list(compiled.values())


def find_hub(_: object) -> torch.Tensor:
    """Give the demo graph a hub, so that the kernel for hubs is compiled too."""
    return torch.tensor([0])


def measure_resources(binary: Any) -> tuple[int, int]:
    """Return a kernel's registers and bytes of stack, which is where registers spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    ((registers, stack_bytes),) = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return int(registers), int(stack_bytes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", nargs="+", type=int, default=[80, 90])
    spill_count = 0
    for capability in parser.parse_args().capabilities:
        for binary in compile_kernels(capability):
            registers, spilled = measure_resources(binary)
            spill_count += spilled > 0
            print(f"sm_{capability} {binary.label}: {registers} registers, {spilled} bytes spilled")
    return int(spill_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
