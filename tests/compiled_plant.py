"""Compiles exported C and calls it through ctypes."""

import ctypes
import subprocess

import torch

from fe_fast.export import export_c

C_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
OK, SKIPPED, INVALID_ARGUMENT, UNTRAINED = 0, 1, -1, -2
# Accessors, so that the tests do not repeat the layout of the struct.
_ACCESSORS = """
#include "plant.c"
unsigned long get_estimator_size(void) { return sizeof(plant_estimator); }
unsigned long get_skipped_count(const plant_estimator *estimator) { return estimator->skipped; }
void copy_coefficients(const plant_estimator *estimator, float *target) {
  memcpy(target, estimator->coefficients, sizeof estimator->coefficients);
}
"""


def run_command(*arguments):
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _call_function(function, *arguments):
    """Tensors become pointers, and empty ones NULL. A Python float is a C float."""
    converted = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            assert argument.is_contiguous() and argument.dtype in (torch.float32, torch.uint8)
            argument = ctypes.c_void_p(argument.data_ptr() if argument.numel() else None)
        converted.append(ctypes.c_float(argument) if isinstance(argument, float) else argument)
    return function(*converted)


class CompiledPlant:
    def __init__(self, model, directory, flags=("-O0",)):
        self.model, self.object_path, library_path = model, directory / "plant.o", directory / "plant.so"
        _, source = export_c(model, directory)
        if hasattr(model, "online"):
            source = directory / "accessors.c"
            source.write_text(_ACCESSORS)
        run_command("cc", *C_FLAGS, *flags, "-fPIC", "-fno-stack-protector", "-c", source, "-o", self.object_path)
        run_command("cc", "-shared", self.object_path, "-o", library_path, "-lm")
        self.library = ctypes.CDLL(str(library_path))

    def step(self, x, u, coefficients, dt):
        x_next = torch.empty_like(x)
        _call_function(self.library.plant_step, x, u, coefficients, float(dt), x_next)
        return x_next

    def linearize(self, x, u, coefficients, dt):
        results = torch.empty_like(x), torch.empty(len(x), len(x)), torch.empty(len(x), len(u))
        _call_function(self.library.plant_linearize, x, u, coefficients, float(dt), *results)
        return results


class CompiledEstimator:
    def __init__(self, plant, coefficients=None, forgetting=0.99):
        self.library, self.shape = plant.library, plant.model.prior.mean.shape
        self.memory = torch.full((self.library.get_estimator_size(),), 0xFF, dtype=torch.uint8)
        self.status = _call_function(self.library.plant_init, self.memory, coefficients, ctypes.c_double(forgetting))

    def update(self, x, x_next, dt, control):
        return _call_function(self.library.plant_update, self.memory, x, x_next, float(dt), control)

    @property
    def skipped(self):
        return _call_function(self.library.get_skipped_count, self.memory)

    @property
    def coefficients(self):
        coefficients = torch.empty(self.shape)
        _call_function(self.library.copy_coefficients, self.memory, coefficients)
        return coefficients

    @property
    def covariance(self):
        covariance = torch.empty(*self.shape, self.shape[1])
        _call_function(self.library.plant_get_covariance, self.memory, covariance)
        return covariance
