"""An MPPI controller swings a pendulum along a reference. Halfway through, its payload changes.

    python examples/mppi.py

The model knows that the angle's derivative is the velocity, and learns the acceleration. With online updates the
controller recovers; with its first coefficients it does not. MPPI is model predictive path integral control (Williams
et al., 2017).
"""

import time

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fe_fast
from fe_fast.demos.control_examples import Episode, parse_options, print_tick_times, train_and_run_episodes

DT = 0.02  # seconds per control tick
DEFAULT_TICKS = 800
MAX_TORQUE = 15.0
MASS_BEFORE = 0.5
MASS_AFTER = 1.5
FORGETTING = 0.95

N_SAMPLES = 256  # candidate plans per tick
HORIZON = 20  # steps per plan
PLAN_TIMES = DT * torch.arange(HORIZON + 1)
NOISE_STD = 2.0
NOISE_HOLD_STEPS = 4  # consecutive steps that share one noise sample
TEMPERATURE = 0.02
VELOCITY_COST_WEIGHT = 0.02


def compute_kinematics(x: Tensor, u: Tensor) -> Tensor:
    velocity = x[..., 1]
    return torch.stack([velocity, torch.zeros_like(velocity)], dim=-1)


def simulate_plant(mass: Tensor | float, x0: Tensor, torques: Tensor) -> Tensor:
    """Simulates the true pendulum, whose link is 1 m long. `torques` is `[..., steps, 1]`."""

    def vector_field(inputs: Tensor) -> Tensor:
        angle, velocity, torque = inputs.unbind(-1)
        acceleration = (torque - 0.3 * velocity) / mass - 9.81 * angle.sin()
        return torch.stack([velocity, acceleration], dim=-1)

    times = DT * torch.arange(torques.shape[-2] + 1)
    return fe_fast.rollout(vector_field, x0, times, controls=torques)


def compute_reference_angles(times: Tensor) -> Tensor:
    return 0.5 + 0.4 * torch.sin(1.5 * times)


def train_model(steps: int) -> fe_fast.FunctionEncoder:
    """Trains on 16 masses with 4 trajectories each. A trajectory holds each of 20 random torques for 5 steps."""
    masses = torch.linspace(0.5, 2, 16)[:, None]
    torque_levels = MAX_TORQUE * (2 * torch.rand(16, 4, 20, 1) - 1)
    torques = torque_levels.repeat_interleave(5, dim=2)
    x0 = torch.randn(16, 4, 2)
    states = simulate_plant(masses, x0, torques)
    times = DT * torch.arange(101)
    model = fe_fast.FunctionEncoder(state_dim=2, control_dim=1, angles=(0,), physics=compute_kinematics, learned=(1,))
    fe_fast.train(model, states, times, torques, steps=steps)
    return model


def sample_noise() -> Tensor:
    return NOISE_STD * torch.randn(N_SAMPLES, HORIZON // NOISE_HOLD_STEPS, 1)


def average_plans(
    model: fe_fast.FunctionEncoder,
    coefficients: Tensor,
    state: Tensor,
    current_time: float,
    plan: Tensor,
    noise: Tensor,
) -> Tensor:
    """Returns the mean of `plan` `[HORIZON, 1]` plus each sample of `noise`, weighted by predicted tracking cost."""
    times = PLAN_TIMES.to(state.device)
    noise = noise.repeat_interleave(NOISE_HOLD_STEPS, dim=1)
    candidate_plans = (plan + noise).clamp(-MAX_TORQUE, MAX_TORQUE)
    angles = model.rollout(state, times, coefficients, candidate_plans)[..., 0]
    angle_errors = angles - compute_reference_angles(current_time + times)
    velocity_errors = angle_errors.diff() / DT
    costs = angle_errors.square().sum(-1) + VELOCITY_COST_WEIGHT * velocity_errors.square().sum(-1)
    weights = torch.softmax(-costs / TEMPERATURE, dim=0)
    return (weights[:, None, None] * candidate_plans).sum(0)


@torch.no_grad()
def run_episode(model: fe_fast.FunctionEncoder, n_ticks: int, adapt_after_change: bool) -> Episode:
    """Runs the control loop. Unless `adapt_after_change`, the coefficients are frozen when the mass changes."""
    torch.manual_seed(1)
    estimator = model.online(forgetting=FORGETTING)
    plan = torch.zeros(HORIZON, 1)
    states = [torch.zeros(2)]
    tick_seconds = []
    for tick in range(n_ticks):
        mass_has_changed = tick >= n_ticks // 2
        start_time = time.perf_counter()
        if tick > 0 and (adapt_after_change or not mass_has_changed):
            estimator.update(states[-2], states[-1], DT, plan[0])
        shifted_plan = torch.cat([plan[1:], plan[-1:]])
        plan = average_plans(model, estimator.coefficients, states[-1], tick * DT, shifted_plan, sample_noise())
        tick_seconds.append(time.perf_counter() - start_time)

        mass = MASS_AFTER if mass_has_changed else MASS_BEFORE
        next_state = simulate_plant(mass, states[-1], plan[:1])[-1]
        states.append(next_state)
    return Episode(torch.stack(states), torch.tensor(tick_seconds))


def main() -> None:
    options = parse_options(__doc__, "figures/mppi.png", DEFAULT_TICKS)
    episodes = train_and_run_episodes(options, train_model, run_episode)

    times = DT * torch.arange(options.ticks + 1)
    reference_angles = compute_reference_angles(times)
    change_time = DT * (options.ticks // 2)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    ax = figure.subplots()
    ax.plot(times, reference_angles, color="0.7", linewidth=4, label="Reference")
    ax.axvline(change_time, color="k", linestyle=":", label=f"Mass {MASS_BEFORE} to {MASS_AFTER} kg")
    for name, episode in episodes.items():
        last_quarter_errors = (episode.states[:, 0] - reference_angles)[-options.ticks // 4 :]
        rms_error = last_quarter_errors.square().mean().sqrt()
        print(f"{name}: RMS error {rms_error:.4f} rad over the last quarter")
        ax.plot(times, episode.states[:, 0], label=name)
    ax.set(xlabel="Seconds", ylabel="Angle, rad")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(options.out, dpi=130)
    print_tick_times(episodes, f"update, then {N_SAMPLES} rollouts of {HORIZON} steps")


if __name__ == "__main__":
    main()
