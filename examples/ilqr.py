"""An iLQR controller drives a two-wheeled robot along a figure eight. Halfway, it gains a load and one motor weakens.

    python examples/ilqr.py

The model knows the robot's kinematics, and learns its accelerations. Each tick updates the coefficients, linearises the
model along the plan, and takes one iteration of the iterative linear-quadratic regulator (Li and Todorov, 2004).
"""

import time
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fe_fast
from fe_fast.demos.control_examples import Episode, parse_options, print_tick_times, train_and_run_episodes

# The state is (x, y, heading, speed, yaw rate), and the controls are the left and the right motor's commands.
DT = 0.1  # seconds per control tick
DEFAULT_TICKS = 320
LAP_SECONDS = 16

HORIZON = 15  # steps per plan
PLAN_TIMES = DT * torch.arange(HORIZON + 1)
STATE_COST_WEIGHTS = torch.tensor([1.0, 1.0, 0.0, 0.0, 0.0])
CONTROL_COST_WEIGHT = 0.002
STEP_SIZES = torch.tensor([1.0, 0.5, 0.2, 0.0])  # of the line search


class Plant(NamedTuple):
    mass: Tensor | float
    right_motor_gain: Tensor | float


PLANT_BEFORE, PLANT_AFTER = Plant(1.0, 1.0), Plant(1.8, 0.55)


def compute_kinematics(x: Tensor, u: Tensor) -> Tensor:
    _, _, heading, speed, yaw_rate = x.unbind(-1)
    zero = torch.zeros_like(speed)
    return torch.stack([speed * heading.cos(), speed * heading.sin(), yaw_rate, zero, zero], dim=-1)


def simulate_plant(plant: Plant, x0: Tensor, controls: Tensor) -> Tensor:
    """Simulates the true robot. `controls` is `[..., steps, 2]`."""

    def vector_field(inputs: Tensor) -> Tensor:
        x, u = inputs[..., :5], inputs[..., 5:]
        speed, yaw_rate, left, right = x[..., 3], x[..., 4], u[..., 0], plant.right_motor_gain * u[..., 1]
        forces = [2 * (left + right) - speed - 0.3 * speed * speed.abs(), 5 * (right - left) - 3 * yaw_rate]
        accelerations = torch.stack([force / plant.mass for force in forces], dim=-1)
        return torch.cat([compute_kinematics(x, u)[..., :3], accelerations], dim=-1)

    return fe_fast.rollout(vector_field, x0, DT * torch.arange(controls.shape[-2] + 1), controls=controls)


def compute_reference_states(times: Tensor) -> Tensor:
    """Only the positions have a cost, so the other states are 0."""
    phase = 2 * torch.pi * times / LAP_SECONDS
    positions = torch.stack([3 * phase.sin(), 1.5 * (2 * phase).sin()], dim=-1)
    return torch.nn.functional.pad(positions, (0, 3))


def train_model(steps: int) -> fe_fast.FunctionEncoder:
    """Trains on 24 robots with 4 trajectories each. A trajectory holds each of 15 random commands for 4 steps."""
    plants = Plant(torch.empty(24, 1).uniform_(0.8, 2), torch.empty(24, 1).uniform_(0.5, 1.1))
    controls = torch.empty(24, 4, 15, 2).uniform_(-1, 2).repeat_interleave(4, dim=2)
    states = simulate_plant(plants, torch.randn(24, 4, 5), controls)
    model = fe_fast.FunctionEncoder(5, 2, angles=(2,), physics=compute_kinematics, learned=(3, 4), ignored=(0, 1, 2))
    fe_fast.train(model, states, DT * torch.arange(61), controls, steps=steps)
    return model


def compute_gains(a: Tensor, b: Tensor, errors: Tensor, plan: Tensor) -> tuple[Tensor, Tensor]:
    """The backward pass: feedforward terms `[HORIZON, 2]` and feedback gains `[HORIZON, 2, 5]`."""
    state_hessian, control_hessian = STATE_COST_WEIGHTS.diag(), CONTROL_COST_WEIGHT * torch.eye(2)
    value_gradient, value_hessian = state_hessian @ errors[-1], state_hessian
    feedforward, feedback = torch.empty(HORIZON, 2), torch.empty(HORIZON, 2, 5)
    for step in reversed(range(HORIZON)):
        q_u = control_hessian @ plan[step] + b[step].T @ value_gradient
        q_uu = control_hessian + b[step].T @ value_hessian @ b[step]
        q_ux = b[step].T @ value_hessian @ a[step]
        feedforward[step], feedback[step] = -torch.linalg.solve(q_uu, q_u), -torch.linalg.solve(q_uu, q_ux)
        value_gradient = state_hessian @ errors[step] + a[step].T @ value_gradient + q_ux.T @ feedforward[step]
        value_hessian = state_hessian + a[step].T @ value_hessian @ a[step] + q_ux.T @ feedback[step]
    return feedforward, feedback


def update_plan(
    model: fe_fast.FunctionEncoder, coefficients: Tensor, state: Tensor, current_time: float, plan: Tensor
) -> Tensor:
    """Returns `plan` `[HORIZON, 2]` after one iteration. The forward pass tries all step sizes as one batch."""
    references = compute_reference_states(current_time + PLAN_TIMES)
    knots = model.rollout(state, PLAN_TIMES, coefficients, plan)
    _, a, b = model.linearize(knots[:-1], DT, coefficients, plan)
    feedforward, feedback = compute_gains(a, b, knots - references, plan)

    x, costs, candidate_controls = state.expand(len(STEP_SIZES), -1), torch.zeros_like(STEP_SIZES), []
    for step in range(HORIZON):
        u = plan[step] + STEP_SIZES[:, None] * feedforward[step] + (x - knots[step]) @ feedback[step].T
        x = model.rollout(x, PLAN_TIMES[:2], coefficients, u[:, None], final_only=True)
        costs += (x - references[step + 1]).square() @ STATE_COST_WEIGHTS + CONTROL_COST_WEIGHT * u.square().sum(-1)
        candidate_controls.append(u)
    return torch.stack(candidate_controls, dim=1)[costs.nan_to_num(torch.inf).argmin()]


@torch.no_grad()
def run_episode(model: fe_fast.FunctionEncoder, tick_count: int, adapt_after_change: bool) -> Episode:
    """Runs the control loop. Unless `adapt_after_change`, the coefficients are frozen when the plant changes."""
    estimator = model.online(forgetting=0.9)
    plan = torch.zeros(HORIZON, 2)
    states = [torch.tensor([0.0, 0.0, torch.pi / 4, 1.0, 0.0])]
    tick_seconds = []
    for tick in range(tick_count):
        plant_has_changed = tick >= tick_count // 2
        start_time = time.perf_counter()
        if tick > 0 and (adapt_after_change or not plant_has_changed):
            estimator.update(states[-2], states[-1], DT, plan[0])
        shifted_plan = torch.cat([plan[1:], plan[-1:]])
        plan = update_plan(model, estimator.coefficients, states[-1], tick * DT, shifted_plan)
        tick_seconds.append(time.perf_counter() - start_time)

        plant = PLANT_AFTER if plant_has_changed else PLANT_BEFORE
        states.append(simulate_plant(plant, states[-1], plan[:1])[-1])
    return Episode(torch.stack(states), torch.tensor(tick_seconds))


def main() -> None:
    options = parse_options(__doc__, "figures/ilqr.png", DEFAULT_TICKS)
    episodes = train_and_run_episodes(options, train_model, run_episode)

    times = DT * torch.arange(options.ticks + 1)
    reference_positions = compute_reference_states(times)[:, :2]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    path_ax, error_ax = figure.subplots(1, 2)
    path_ax.plot(*reference_positions.T, color="0.7", linewidth=4)
    error_ax.axvline(DT * (options.ticks // 2), color="k", linestyle=":", label="The plant changes")
    for name, episode in episodes.items():
        positions = episode.states[:, :2]
        distances = (positions - reference_positions).norm(dim=-1)
        rms_error = distances[-options.ticks // 4 :].square().mean().sqrt()
        print(f"{name}: RMS error {rms_error:.4f} m over the last quarter")
        path_ax.plot(*positions.T)
        error_ax.plot(times, distances, label=name)
    path_ax.set(xlabel="x, m", ylabel="y, m", aspect="equal")
    error_ax.set(xlabel="Seconds", ylabel="Distance from the reference, m")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(options.out, dpi=130)
    print_tick_times(episodes, f"update, then one iteration over {HORIZON} steps")


if __name__ == "__main__":
    main()
