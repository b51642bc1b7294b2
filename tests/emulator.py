"""Runs a cooperative launch without a card: Triton's interpreter, with one process for each net and shared memory.

This tests the exchange protocol. It says nothing about a card's memory model.
"""

import multiprocessing
from contextlib import contextmanager
from unittest import mock

TIMEOUT = 240
WRITTEN_ARGUMENTS = (
    *("result", "tangents", "tape", "exchange", "workspace", "history"),
    *("grad_weight", "grad_x", "grad_controls", "grad_coefficients"),
)


@contextmanager
def emulate_concurrent_programs(skipped_nets=()):
    """The programs of `skipped_nets` never start."""
    from triton.runtime.interpreter import interpreter_builder

    from fe_fast.kernels.launch import Launcher

    launch_in_sequence = Launcher.__call__

    def run_programs(launcher, net, net_count, group_count, arguments):
        def set_grid_index(_, group, z):
            interpreter_builder.grid_dim = (net_count, group_count, 1)
            interpreter_builder.grid_idx = (net, group, z)

        interpreter_builder.set_grid_idx = set_grid_index
        launch_in_sequence(launcher, 1, group_count, **arguments)

    def launch(launcher, net_count, group_count, /, **arguments):
        if not launcher.is_cooperative:
            return launch_in_sequence(launcher, net_count, group_count, **arguments)
        for name in WRITTEN_ARGUMENTS:
            if arguments.get(name) is not None:
                arguments[name].share_memory_()
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=run_programs, args=(launcher, net, net_count, group_count, arguments), daemon=True)
            for net in range(net_count)
            if net not in skipped_nets
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(TIMEOUT)
                assert process.exitcode == 0, f"a program ended with exit code {process.exitcode}"
        finally:
            for process in processes:
                process.kill()

    with mock.patch.object(Launcher, "__call__", launch):
        yield
