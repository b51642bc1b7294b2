"""A check process whose kernels have planted faults.

PLANTED_FAULTS is a JSON object from a candidate's name, or "*", to a fault. Each start appends a line to PLANTED_LOG.
"""

import ctypes
import json
import os
import time

import torch

from fe_fast.backends import gpu
from fe_fast.selfcheck import server

FAULTS = json.loads(os.environ["PLANTED_FAULTS"])


def access_illegal_address(launcher):
    """On a card, the kernel reads its weights from an address that is not mapped."""
    if launcher.device.type == "cpu":
        ctypes.string_at(0)
    launch = launcher.launch_forward

    class FaultyLauncher:
        capacity, is_cooperative = launch.capacity, launch.is_cooperative

        def __call__(self, *grid, **arguments):
            launch(*grid, **arguments | {"weight": 2**40})

    launcher.launch_forward = FaultyLauncher()


def plant_fault(launcher, fault):
    run_forward, run_backward = launcher.run_forward, launcher.run_backward

    def run_faulty_forward(*arguments):
        if fault == "crash":
            access_illegal_address(launcher)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "slow":
            time.sleep(1)
        elif fault == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        result, tape = run_forward(*arguments)
        if fault == "wrong value":
            result[-1] *= 1.01
        elif fault == "unwritten value":
            result[-1] = torch.empty_like(result[-1])
        return result, tape

    def run_faulty_backward(*arguments):
        gradients = run_backward(*arguments)
        if fault == "wrong gradient":
            gradients.weight.mul_(1.005)
        return gradients

    launcher.run_forward, launcher.run_backward = run_faulty_forward, run_faulty_backward


def build_faulty_kernel(signature, candidate, device, build_kernel=gpu.build_kernel):
    kernel = build_kernel(signature, candidate, device)
    if fault := FAULTS.get(candidate.name, FAULTS.get("*")):
        plant_fault(kernel.launcher, fault)
    return kernel


if __name__ == "__main__":
    with open(os.environ["PLANTED_LOG"], "a") as log:
        print("started", file=log)
    gpu.build_kernel = build_faulty_kernel
    if FAULTS.get("torch") == "slow":
        server._time_torch = lambda *_: server.Verdict(server.PASSED, 1e3)
    server.serve_requests()
