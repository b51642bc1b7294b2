"""Threads, forks, signals and memory limits. Code that could hang or crash runs in a subprocess."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import fe_fast
from fe_fast.core._compat import fill_empty_with_nan

from .compare import assert_near

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals and /proc")
skip_under_asan = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="AddressSanitizer replaces the allocator"
)

# Set explicitly: xdist workers and their subprocesses have OMP_NUM_THREADS=1, which would skip the parallel paths.
THREAD_COUNT = 2

SCRIPT_PREAMBLE = f"""
import os, signal, threading, torch, fe_fast
torch.set_num_threads({THREAD_COUNT})
torch.manual_seed(0)
net = fe_fast.GroupedMLP([2, 64, 64, 2], 8)
coefficients = torch.randn(1, 8)

def get_peak_mib():
    status = open("/proc/self/status").read()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024
"""


def run_in_subprocess(script, **environment):
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def compute_gradient(net, batch):
    x0 = torch.linspace(-1, 1, 2 * batch).view(batch, 2)
    states = fe_fast.rollout(net, x0, torch.linspace(0, 1, 30), torch.ones(1, 8))
    coefficients = fe_fast.least_squares(net(states), states, 1.0)
    return torch.autograd.grad(coefficients.sum(), net.weight)[0]


def test_calls_from_several_threads(set_thread_count):
    set_thread_count(THREAD_COUNT)
    net = fe_fast.GroupedMLP([2, 64, 64, 2], 8)
    batches = [1, 3, 100] * 4
    # OpenMP's thread count is per thread, so each worker sets it too.
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(THREAD_COUNT,)) as pool:
        gradients = list(pool.map(lambda batch: compute_gradient(net, batch), batches))
    for batch, actual in zip(batches, gradients, strict=True):
        assert_near(actual, compute_gradient(net, batch), 1e-3)


def test_backend_selection_is_thread_local():
    def get_backend_name():
        with fe_fast.trace_dispatch() as calls:
            fe_fast.GroupedMLP([1, 1])(torch.ones(1))
        return calls[0].backend

    with fe_fast.use_backend("torch"), ThreadPoolExecutor(1) as pool:
        assert get_backend_name() == "torch"
        assert pool.submit(get_backend_name).result() == "cpp"


class RolloutDataset:
    net = fe_fast.GroupedMLP([2, 64, 64, 2], 8).requires_grad_(False)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return fe_fast.rollout(self.net, torch.ones(1 + 50 * index, 2), torch.linspace(0, 1, 100), torch.ones(1, 8))


def test_forked_data_loader_workers(set_thread_count):
    set_thread_count(THREAD_COUNT)  # so that the parent has started a thread pool before it forks
    expected_items = [RolloutDataset()[index] for index in range(4)]
    loader = DataLoader(RolloutDataset(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120)
    for actual, expected in zip(loader, expected_items, strict=True):
        assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("thread_count", "environment"), [(4, {"OMP_THREAD_LIMIT": "1"}), (32, {})], ids=["limited", "oversubscribed"]
)
def test_thread_limit_and_oversubscription(thread_count, environment):
    script = f"""
    def compute_gradient():
        times = torch.linspace(0, 1, 50)
        states = torch.cat([fe_fast.rollout(net, torch.ones(batch, 2), times, coefficients) for batch in (1, 200)])
        solution = fe_fast.least_squares(net(states).flatten(0, 1), states.detach().flatten(0, 1), 1e3)
        return torch.autograd.grad(solution.norm(), net.weight)[0]
    torch.set_num_threads(1)
    expected = compute_gradient()
    torch.set_num_threads({thread_count})
    print(float((compute_gradient() - expected).norm() / expected.norm()))
    """
    assert float(run_in_subprocess(script, **environment)) < 1e-4


@pytest.mark.parametrize(
    "arguments", ["torch.ones(2), torch.arange(10**7)", "torch.ones(4096, 2), torch.arange(10**6)"]
)
def test_sigint_interrupts_long_rollout(arguments):
    script = f"""
    net = fe_fast.GroupedMLP([2, 512, 512, 2], 8).requires_grad_(False)
    # A background job inherits SIGINT as ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        fe_fast.rollout(net, {arguments}, coefficients, final_only=True)
    except KeyboardInterrupt:
        print(bool(net(torch.ones(2)).isfinite().all()))
    """
    assert run_in_subprocess(script) == "True"


@skip_under_asan
def test_out_of_memory_raises():
    script = """
    import resource
    wide_net = fe_fast.GroupedMLP([1, 2**22, 1], 2)
    mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    limit = mapped_bytes + 2**28
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    def allocate_large_output():
        fe_fast.rollout(net, torch.ones(10**4, 2), torch.arange(10**4), coefficients)
    def allocate_large_workspace():
        wide_net(torch.ones(4096, 1))
    for call in (allocate_large_output, allocate_large_workspace):
        try:
            call()
        except (MemoryError, RuntimeError):
            print("raised")
    """
    assert run_in_subprocess(script).split() == ["raised", "raised"]


@skip_under_asan
def test_peak_memory_bounded():
    script = """
    def run_training_steps(step_count):
        for _ in range(step_count):
            states = fe_fast.rollout(net, torch.ones(16, 2), torch.arange(5) / 10, coefficients)
            fe_fast.least_squares(net(states), states).sum().backward()
    run_training_steps(50)
    baseline_mib = get_peak_mib()
    run_training_steps(1000)
    with torch.no_grad():  # storing every state would take 160 MB
        fe_fast.rollout(fe_fast.GroupedMLP([2, 2]), torch.ones(2000, 2), torch.linspace(0, 1, 10001), final_only=True)
    print(get_peak_mib() - baseline_mib)
    """
    assert float(run_in_subprocess(script)) < 20


@skip_under_asan
@pytest.mark.slow
def test_long_backward_memory_excludes_activations():
    script = """
    def run_backward(steps):
        fe_fast.rollout(net, torch.ones(16, 2), torch.linspace(0, 1, steps + 1), coefficients).sum().backward()
    run_backward(100)
    baseline_mib = get_peak_mib()
    run_backward(10000)  # storing the activations would take 2.6 GB
    print(get_peak_mib() - baseline_mib)
    """
    assert float(run_in_subprocess(script)) < 20


@pytest.mark.large
def test_element_count_above_int32_max():
    net = fe_fast.GroupedMLP([1, 1025]).requires_grad_(False)
    x = torch.linspace(-1, 1, 2**21)[:, None]
    with torch.no_grad(), fill_empty_with_nan(False):
        result = net(x)
    assert result.numel() > 2**31
    assert_near(result[-5:], net(x[-5:]), 1e-6)
    targets = x[:1].expand(205, 1)
    coefficients = fe_fast.least_squares(result.view(2**21, 205, 1, 5), targets)
    expected = fe_fast.least_squares(result[-1].view(205, 1, 5), targets)
    assert_near(coefficients[-1], expected, 1e-6)
