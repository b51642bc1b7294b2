"""Compiles a kernel once for fixed argument types, and launches it with little host time.

Triton's own launcher compiles a new binary for each pattern of alignments and sizes. Here one binary serves them all,
so the binary that passed the check on the card is the one that runs.
"""

import ctypes
import inspect
import re
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from fe_fast.core._compat import get_cuda_device_index, get_cuda_stream_handle

IS_INTERPRETED = triton.knobs.runtime.interpret
INTERPRETER_CAPACITY = 8  # resident programs, so that tests cover groups that take several tiles
_TYPE_NAMES = {tl.tensor: "*fp32", tl.int32: "i32", tl.int64: "i64", tl.float64: "fp64"}
_ALIGNED_ARGUMENTS = ("workspace",)  # always fresh from torch's allocator


def find_rejected_instruction(ptx: str, triton_version: str = triton.__version__) -> str | None:
    """An instruction of `ptx` that is too inaccurate, or that is reported to fail on Hopper cards."""
    patterns = [
        r"mma\S*\.tf32\S*",  # no product here may round to TF32
        r"wgmma\S*\.m64n8k\d+\S*",  # reads shared memory out of bounds: triton-lang/triton#10629
    ]
    if triton_version.startswith("3.7."):
        patterns.append(r"wgmma\S*\.m64n32k\d+\S*")  # likewise on tiles of width 32: triton-lang/triton#11366
    match = re.search("|".join(patterns), ptx)
    return match[0] if match else None


class RejectedKernelError(RuntimeError):
    pass


class Launcher:
    """Calling it launches `kernel` on the current stream of `device`, with the arguments given by name.

    Args:
        types: Triton's name of each argument's type, where the kernel's annotation does not give it. None marks an
            argument that is always None. A named tuple has a type for each field.
        constants: The constexpr arguments.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        types: dict[str, Any],
        constants: dict[str, Any],
        num_warps: int,
        is_cooperative: bool = False,
    ) -> None:
        self.kernel, self.device, self.types, self.constants = kernel, device, types, constants
        self.num_warps, self.is_cooperative = num_warps, is_cooperative
        self._get_runtime_arguments = itemgetter(*[name for name in kernel.arg_names if name not in constants])
        self._constant_values = tuple(constants[name] for name in kernel.arg_names[-len(constants) :])

    def compile(self, capability: int | None = None) -> CompiledKernel:
        """For a compute capability such as 90, by default that of the device. Triton caches the result on disk."""
        if capability is None:
            major, minor = torch.cuda.get_device_capability(self.device)
            capability = 10 * major + minor
        signature: dict[str, Any] = {}
        constexprs: dict[tuple[int, ...], Any] = {}
        attributes = {}
        for index, (name, parameter) in enumerate(inspect.signature(self.kernel.fn).parameters.items()):
            kind = self.types.get(name, _TYPE_NAMES.get(parameter.annotation))
            if isinstance(kind, tuple):
                signature[name] = type(kind)(*(entry or "constexpr" for entry in kind))
                constexprs |= {(index, field): None for field, entry in enumerate(kind) if entry is None}
            elif kind is None:
                signature[name], constexprs[index,] = "constexpr", self.constants.get(name)
            else:
                signature[name] = kind
                if name in _ALIGNED_ARGUMENTS:
                    attributes[index,] = [["tt.divisibility", 16]]
        # With more than one stage, the compiler would keep several copies of a block in shared memory.
        options = {"num_warps": self.num_warps, "num_stages": 1, "enable_fp_fusion": True}
        options["launch_cooperative_grid"] = self.is_cooperative
        source = ASTSource(self.kernel, signature, constexprs, attributes)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)

    @cached_property
    def _binary(self) -> CompiledKernel:
        binary = self.compile()
        if instruction := find_rejected_instruction(binary.asm["ptx"]):
            raise RejectedKernelError(f"{binary.name} compiles to {instruction}")
        with torch.cuda.device(self.device):
            binary._init_handles()
        return binary

    @cached_property
    def capacity(self) -> int:
        """The number of programs that can be resident on the device at once."""
        if IS_INTERPRETED:
            return INTERPRETER_CAPACITY
        binary, count = self._binary, ctypes.c_int()
        function, shared_bytes = ctypes.c_void_p(binary.function), ctypes.c_size_t(binary.metadata.shared)
        query = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor
        with torch.cuda.device(self.device):
            status = query(ctypes.byref(count), function, 32 * self.num_warps, shared_bytes)
        if status != 0:
            raise RuntimeError(f"the occupancy query for {binary.name} failed with CUDA error {status}")
        return count.value * torch.cuda.get_device_properties(self.device).multi_processor_count

    def __call__(self, grid_x: int, grid_y: int, /, **arguments: Any) -> None:
        if IS_INTERPRETED:
            self.kernel[grid_x, grid_y](**arguments, **self.constants)
        elif get_cuda_device_index() != self.device.index:
            with torch.cuda.device(self.device):
                self(grid_x, grid_y, **arguments)
        else:
            binary, stream = self._binary, get_cuda_stream_handle(self.device.index)
            values = self._get_runtime_arguments(arguments) + self._constant_values
            binary.run(grid_x, grid_y, 1, stream, binary.function, binary.packed_metadata, None, None, None, *values)
