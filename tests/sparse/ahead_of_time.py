"""Compiles what the fused operations would launch, for a GPU that isn't there."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    local_bytes: int
    """Each thread's stack and local memory, which is where ptxas spills registers."""
    ptx: str


def compile_launches(capability, function):
    """The distinct variants that `function` launches. Triton specializes them as on a real GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    from dpengine.sparse.kernels.fused import operations

    variants = {}

    def launch(program, grid, tensors, counts, **constants):
        kernel = program.warmup(*tensors, *counts, grid=grid, **constants)
        variants.setdefault(kernel.hash, (f"{kernel.name} {constants}", kernel))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(triton.runtime.jit, "driver", SimpleNamespace(active=driver)),
        patch.object(operations, "launch", launch),
    ):
        function()
    return [_describe(*each, triton.knobs.nvidia.cuobjdump.path) for each in variants.values()]


def _describe(name, kernel, cuobjdump):
    with TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([cuobjdump, "-res-usage", binary], text=True, timeout=60)
    used = {key: int(value) for key, value in re.findall(r"([A-Z]+):(\d+)", report)}
    shared, local = kernel.metadata.shared + used["SHARED"], used["STACK"] + used["LOCAL"]
    return Compiled(name, shared, used["REG"], local, kernel.asm["ptx"])
