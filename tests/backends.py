"""Every backend that this machine can run, with each of its instruction sets and devices."""

from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

import torch

import fe_fast
from fe_fast.backends import cpp, gpu, selection
from fe_fast.kernels.candidates import list_candidates

from .emulator import emulate_concurrent_programs


def select_unchecked(signature, device, allows_torch):
    """The first candidate that fits the card. A faulty kernel then fails its test, where the check would skip it."""
    from triton.runtime.errors import OutOfResources

    for tier in list_candidates(signature, torch.cuda.get_device_properties(device).multi_processor_count):
        for candidate in tier:
            with suppress(OutOfResources):
                if all(
                    launcher.capacity for launcher in gpu.build_kernel(signature, candidate, device).launcher.launchers
                ):
                    return candidate
    raise AssertionError(f"no candidate fits {signature}")


@contextmanager
def pin_candidate(backend, candidate, skipped_nets=()):
    """Runs the ops inside on one GPU kernel, unchecked, and asserts that they took that route."""
    with ExitStack() as stack:
        stack.enter_context(selection.TRITON.override_selector(lambda *_: candidate))
        if backend.is_interpreted:
            stack.enter_context(emulate_concurrent_programs(skipped_nets))
        calls = stack.enter_context(fe_fast.trace_dispatch())
        yield
    assert {(call.backend, call.kernel) for call in calls} == {("triton", candidate.name)}


def record_signatures(function):
    """Runs `function` on the CPU, and returns the GPU signature of each call for which it selects a kernel."""
    select_kernel = mock.Mock(wraps=selection.CPP.select_kernel)
    spy = mock.patch.multiple(selection.CPP, select_kernel=select_kernel, select_tangent_kernel=select_kernel)
    with fe_fast.use_backend("auto"), fe_fast.trace_dispatch(), spy:
        function()
    return [gpu.get_signature(call.args[0]) for call in select_kernel.call_args_list]


@dataclass(frozen=True)
class Backend:
    name: str
    variant: str = ""
    device: str = "cpu"

    def __str__(self):
        return "-".join(filter(None, [self.name, self.variant]))

    @property
    def is_interpreted(self):
        return self.variant == "interpreter"

    @property
    def dtypes(self):
        return [torch.float32] if self.name == "triton" else [torch.float32, torch.float64]

    @contextmanager
    def active(self):
        with ExitStack() as stack:
            stack.enter_context(fe_fast.use_backend(self.name))
            if self.name == "cpp":
                stack.enter_context(mock.patch.object(selection.CPP, "kernel", cpp.load_kernel(self.variant)))
            elif self.name == "triton" and self.device == "cuda":
                stack.enter_context(selection.TRITON.override_selector(select_unchecked))
            yield


CPP = [] if selection.CPP.unavailable_reason else [Backend("cpp", name) for name in cpp.list_instruction_sets()]
CPU = [Backend("torch"), *CPP]
if selection.TRITON.unavailable_reason:
    TRITON = []
elif torch.cuda.is_available():
    TRITON = [Backend("triton", "cuda", "cuda")]
else:
    TRITON = [Backend("triton", "interpreter")]
COMPILED = CPP + TRITON
ALL = CPU + TRITON + [Backend("torch", "cuda", "cuda")] * torch.cuda.is_available()
