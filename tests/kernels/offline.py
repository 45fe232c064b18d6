"""Compiles kernels for a GPU that need not be there, with the arguments and tiles that their own launchers choose.

`compiled("tests.kernels.test_compile:training_step", 90)` calls that function in a fresh process, where Triton is not
interpreting, every launch only compiles, and `launch.gpu` describes the chosen card. Tensors can be on the meta device.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_80's tiles also serve the consumer cards, which have the least


class Kernel(NamedTuple):
    name: str
    shared: int  # bytes
    registers: int
    spilled: int  # bytes of stack for each thread
    instructions: list[str]  # the distinct PTX opcodes, such as "ld.global.v4.b32"

    def uses(self, prefix):
        return any(instruction.startswith(prefix) for instruction in self.instructions)


def compiled(function, capability, *arguments):
    """One `Kernel` for each variant that `function(*arguments)` launches."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [environment.get("PYTHONPATH")])]
    command = [sys.executable, "-m", __spec__.name, function, str(capability), json.dumps(arguments)]
    done = subprocess.run(command, env=environment | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return [Kernel(*fields) for fields in json.loads(done.stdout.splitlines()[-1])]


def compile_only(capability):
    """From now on, launches in this process only compile. Returns the dictionary that collects the binaries."""
    import triton
    from triton.backends.compiler import GPUTarget

    from gpt2rt_kernels import launch

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    binaries, run = {}, triton.JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        binary = run(self, *args, grid=grid, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = warm_up
    launch.gpu = lambda device: launch.Gpu(hopper=capability == 90, processors=132 if capability == 90 else 108)
    return binaries


def describe(binary):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    opcodes = re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]+)\s", binary.asm["ptx"], re.MULTILINE)
    return Kernel(binary.name, binary.metadata.shared, registers, stack, sorted(set(opcodes)))


if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    found = compile_only(int(sys.argv[2]))
    getattr(importlib.import_module(module), name)(*json.loads(sys.argv[3]))
    print(json.dumps([describe(binary) for binary in found.values()]))
