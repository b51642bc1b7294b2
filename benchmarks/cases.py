"""The benchmark cases and their seeded input data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import fe_fast
from fe_fast.demos import systems

# Does the timed work once, and returns the arrays that are compared between implementations.
Workload = Callable[[], tuple[Any, ...]]

# Ridge penalties on the sum and on the mean of squared errors.
RIDGE_OF_SUM = 1e-6
RIDGE_OF_MEAN = 1e-3
LEARNING_RATE = 1e-3

# Settings of the `shoot` task.
GROUP_SIZE = 3
CONTINUITY_TERM = 200
RTOL = 1e-3
ATOL = 1e-6


@dataclass(frozen=True)
class Case:
    """One benchmark problem. `task` names the function that each implementation provides:

    train_euler   the notebook's loss, gradient and Adam step on `batch` trajectories of `points` transitions
    train_steps   function-encoder's loss and gradient: fit on `examples`, evaluate on `points`, for `batch` systems
    adapt         the notebook's coefficients from a trajectory of `points`
    rollout       `batch` trajectories of `steps` RK4 steps
    plan          the gradient of such a rollout's cost with respect to its controls
    shoot         the multiple-shooting loss and its gradient on the cubic spiral
    """

    name: str
    task: str
    k: int = 8  # basis functions
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    d: int = 2  # state dimension
    m: int = 0  # control dimension
    time_input: str | None = None
    mix: str = "field"
    shared_trunk: bool = False  # one net with k heads, evaluated and not integrated
    batch: int = 1
    points: int = 0
    examples: int = 0
    steps: int = 0
    goal: float = 2  # target speed-up over the fastest peer
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @property
    def sizes(self) -> list[int]:
        input_size = self.d + self.m + bool(self.time_input)
        output_size = self.d * self.k if self.shared_trunk else self.d
        return [input_size, *self.hidden, output_size]

    @property
    def net_count(self) -> int:
        return 1 if self.shared_trunk else self.k

    @property
    def is_plain_rollout(self) -> bool:
        """Whether the case is a rollout of one ODE with no controls, which a solver library can run."""
        return self.task == "rollout" and self.mix == "field" and not self.m

    @property
    def flops(self) -> float | None:
        """FLOP count of the matrix products, without recomputation. None for a task with adaptive steps."""
        stage_count = 1 if self.shared_trunk else 4
        pass_count = {
            "train_euler": 3 * self.batch * self.points,
            "train_steps": 3 * stage_count * self.batch * (self.points + self.examples),
            "adapt": self.points - 1,
            "rollout": stage_count * self.batch * self.steps,
            "plan": 2 * stage_count * self.batch * self.steps,
        }.get(self.task)
        if pass_count is None:
            return None
        weights_per_net = sum(fan_in * fan_out for fan_in, fan_out in pairwise(self.sizes))
        return 2.0 * pass_count * self.net_count * weights_per_net

    def build_net(self) -> fe_fast.GroupedMLP:
        torch.manual_seed(0)
        input_map = 3 if self.task == "shoot" else None
        requires_grad = self.task in ("train_euler", "train_steps", "shoot")
        net = fe_fast.GroupedMLP(self.sizes, self.net_count, self.activation, input_map)
        return net.to(self.device, self.dtype).requires_grad_(requires_grad)

    @cached_property
    def data(self) -> SimpleNamespace:
        torch.manual_seed(1)
        tensors = {name: value.to(self.device, self.dtype).contiguous() for name, value in self._make_data().items()}
        return SimpleNamespace(**tensors)

    def _make_data(self) -> dict[str, Tensor]:
        if self.task == "shoot":
            times = torch.linspace(0, 5, 30)
            states = systems.simulate(systems.cubic_spiral, torch.tensor([2.0, 0.0]), times, 64)
            return {"times": times, "states": states}
        if self.task in ("train_euler", "adapt"):
            time_count = self.points if self.task == "adapt" else self.points + 1
            times = 0.05 * torch.arange(time_count)
            field = systems.van_der_pol(torch.linspace(0.5, 2.5, self.batch))
            x0 = torch.rand(self.batch, 2) * 2 - 1
            states = systems.simulate(field, x0, times)
            return {"states": states[0] if self.task == "adapt" else states, "dt": times.diff()}
        if self.task == "train_steps":
            shape = (self.batch, self.examples + self.points)
            x = torch.rand(*shape, self.d) * 7 - 3.5
            system_matrices = torch.randn(self.batch, self.d, self.d)
            delta_x = 0.1 * torch.sin(x @ system_matrices / self.d**0.5)
            return {"x": x, "u": torch.randn(*shape, self.m), "dt": torch.full(shape, 0.1), "delta_x": delta_x}
        coefficient_rows = self.d if self.mix == "field" else 1
        return {
            "x0": torch.randn(self.batch, self.d),
            "times": torch.linspace(0, min(0.05 * self.steps, 5), self.steps + 1),
            "coefficients": torch.randn(1, coefficient_rows, self.k) / self.k**0.5,
            "controls": torch.randn(self.batch, self.steps, self.m),
        }


_relu_base = Case("", "train_steps", activation="relu", mix="step", examples=100, points=1000)
WORKLOADS = [
    Case("train-small", "train_euler", batch=5, points=299),
    replace(_relu_base, name="train-large", k=10, time_input="step", batch=50, goal=4),
    Case("adapt", "adapt", points=100),
    Case("rollout-one", "rollout", steps=499),
    Case("rollout-batch", "rollout", batch=1024, steps=50),
    replace(_relu_base, name="mpc", task="plan", k=100, hidden=(51,) * 4, d=13, m=4, batch=100, steps=10),
    Case("shoot", "shoot", k=1, hidden=(16,)),
]

_published_base = replace(_relu_base, k=11, batch=10, goal=1.5)
_vehicle_base = replace(_published_base, k=8, hidden=(128, 128), d=6, m=2, time_input="step")
_ant_base = replace(_published_base, k=100, hidden=(51,) * 4, d=29, m=8)
PUBLISHED = [
    replace(_published_base, name="77x3-train", hidden=(77, 77, 77)),
    replace(_published_base, name="100x1-train", hidden=(100,), examples=1000),
    replace(_published_base, name="100x1-rollout", task="rollout", hidden=(100,), steps=999),
    replace(_vehicle_base, name="128x2-train", batch=32),
    replace(_vehicle_base, name="128x2-rollout", task="rollout", batch=50, steps=15),
    replace(_ant_base, name="51x4-train", points=900),
    replace(_ant_base, name="51x4-rollout", task="rollout", steps=100),
    replace(_published_base, name="trunk-256-train", hidden=(256, 256, 256), shared_trunk=True),
]


def generate_random_cases(count: int = 6, seed: int = 2027) -> list[Case]:
    """Returns cases with random sizes, for which no kernel was tuned."""
    generator = torch.Generator().manual_seed(seed)

    def sample_log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** torch.rand((), generator=generator).item())

    cases = []
    for index in range(count):
        task = ("train_steps", "rollout", "plan")[index % 3]
        activation = ("tanh", "relu")[index % 2]
        mix = ("field", "step")[index // 3 % 2]
        k = sample_log_uniform(3, 32)
        width = sample_log_uniform(20, 128)
        depth = sample_log_uniform(1, 4)
        d = sample_log_uniform(2, 16)
        m = sample_log_uniform(1, 4)
        batch = sample_log_uniform(2, 20) if task == "train_steps" else sample_log_uniform(1, 500)
        lengths = {
            "examples": sample_log_uniform(50, 200),
            "points": sample_log_uniform(100, 1000),
            "steps": sample_log_uniform(5, 60),
        }
        name = f"{task}-k{k}-{width}x{depth}-d{d}-b{batch}"
        hidden = (width,) * depth
        cases.append(Case(name, task, k, hidden, activation, d, m, mix=mix, batch=batch, goal=1.5, **lengths))
    return cases


SUITES = {"workloads": WORKLOADS, "published": PUBLISHED, "random": generate_random_cases()}
CASES = {case.name: case for suite in SUITES.values() for case in suite}


def select_cases(names: Iterable[str]) -> list[Case]:
    """Resolves each of `names` to a suite's cases or to a single case."""
    cases = []
    for name in names:
        cases += SUITES[name] if name in SUITES else [CASES[name]]
    return cases
