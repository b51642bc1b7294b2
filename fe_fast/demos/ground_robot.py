"""Simulates a teleoperated skid-steer robot on several terrains, and the logs that it records."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

STATE_COLUMNS = ("vx", "vy", "wz")  # body frame: m/s, m/s, rad/s
CONTROL_COLUMNS = ("cmd_vx", "cmd_wz")
ODOMETRY_COLUMNS = ("time", "x", "y", "yaw", *STATE_COLUMNS)
COMMAND_COLUMNS = ("time", *CONTROL_COLUMNS)
LOG_FILES = {"odom.csv": ODOMETRY_COLUMNS, "cmd_vel.csv": COMMAND_COLUMNS}  # in the order of `RawLog`

DURATION = 180.0  # s
ODOMETRY_DT = 0.01  # s; also the integration step
COMMAND_DT = 0.1  # s
STEPS_PER_COMMAND = round(COMMAND_DT / ODOMETRY_DT)
START_TIME = 1.7e9  # Unix time of the first log

GRAVITY = 9.81  # m/s²
# Planar vectors are complex numbers: forward + 1j * left.
WHEEL_POSITIONS = np.array([0.13 + 0.19j, -0.13 + 0.19j, 0.13 - 0.19j, -0.13 - 0.19j])  # m
GYRATION_RADIUS = 0.2  # m
MAX_COMMAND = np.array([2.0, 2.5])  # m/s, rad/s
MAX_WHEEL_ACCELERATION = 8.0  # m/s², at the tread
ACTUATOR_DELAY = 0.15  # s
SENSOR_NOISE = np.array([0.06, 0.06, 0.08])  # standard deviation of each state's white noise
SENSOR_DRIFT = np.array([0.1, 0.1, 0.04])  # standard deviation of each state's correlated error


class Terrain(NamedTuple):
    friction: float  # the largest tyre force over the wheel load
    slip_speed: float  # m/s; the tyre force reaches 71% of its limit at this slip
    rolling_resistance: float  # 1/s
    motor_lag: float  # s; the time constant of the wheel speeds under this terrain's load
    roughness: float  # the standard deviation of the force of bumps over the wheel load, at 1 m/s


TERRAINS = {
    "pavement": Terrain(0.90, 0.25, 0.05, 0.22, 0.62),
    "turf": Terrain(0.70, 0.30, 0.20, 0.26, 0.48),
    "grass": Terrain(0.55, 0.35, 0.30, 0.28, 0.37),
    "gravel": Terrain(0.45, 0.45, 0.25, 0.22, 0.31),
    "sand": Terrain(0.40, 0.60, 0.60, 0.32, 0.17),
    "wet_tile": Terrain(0.28, 0.25, 0.05, 0.17, 0.15),
    "snow": Terrain(0.20, 0.35, 0.20, 0.18, 0.12),
    "mulch": Terrain(0.42, 0.50, 0.40, 0.27, 0.24),
    "ice": Terrain(0.11, 0.20, 0.02, 0.14, 0.05),
}
TEST_TERRAINS = ("mulch", "ice")  # one inside the range of the training terrains, and one outside it
TRAINING_TERRAINS = tuple(name for name in TERRAINS if name not in TEST_TERRAINS)


class RawLog(NamedTuple):
    odometry: np.ndarray  # [rows, ODOMETRY_COLUMNS], near 100 Hz
    commands: np.ndarray  # [rows, COMMAND_COLUMNS], near 10 Hz


class UniformRun(NamedTuple):
    states: np.ndarray  # [T, 3]
    times: np.ndarray  # [T]
    controls: np.ndarray  # [T, 2]


def simulate_runs(duration: float = DURATION, seed: int = 0) -> dict[str, UniformRun]:
    """Returns each terrain's measurements at 10 Hz, with process and sensor noise but no logging faults."""
    odometry, commands = _simulate_measurements(duration, np.random.default_rng(seed))
    times = COMMAND_DT * np.arange(len(commands))
    states = odometry[::STEPS_PER_COMMAND, :, 3:]
    return {
        name: UniformRun(states[:, index].copy(), times.copy(), commands[:, index].copy())
        for index, name in enumerate(TERRAINS)
    }


def simulate_raw_logs(duration: float = DURATION, seed: int = 0) -> dict[str, RawLog]:
    """Returns the drives of `simulate_runs` as a logger records them: with bursts, repeated stamps and dropouts."""
    generator = np.random.default_rng(seed)
    odometry, commands = _simulate_measurements(duration, generator)
    logs = {}
    for index, name in enumerate(TERRAINS):
        start_time = START_TIME + 3600 * index
        logs[name] = RawLog(
            _record_stream(odometry[:, index], start_time, ODOMETRY_DT, 3, generator),
            _record_stream(commands[:, index], start_time, COMMAND_DT, 1, generator),
        )
    return logs


def write_logs(logs: Mapping[str, RawLog], output_directory: Path | str) -> None:
    """Writes NAME/odom.csv and NAME/cmd_vel.csv under `output_directory` for each log."""
    for name, log in logs.items():
        directory = Path(output_directory) / name
        directory.mkdir(parents=True, exist_ok=True)
        for (file_name, columns), rows in zip(LOG_FILES.items(), log, strict=True):
            np.savetxt(directory / file_name, rows, "%.6f", ",", header=",".join(columns), comments="")


def list_log_paths(output_directory: Path) -> list[Path]:
    """Returns the files that `write_logs` writes for all terrains."""
    return [output_directory / name / file_name for name in TERRAINS for file_name in LOG_FILES]


def _simulate_measurements(duration: float, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns odometry `[steps, terrains, 6]` at 100 Hz and commands `[steps / 10, terrains, 2]` at 10 Hz."""
    command_count = round(duration / COMMAND_DT)
    if command_count < 2:
        raise ValueError(f"duration must be at least {2 * COMMAND_DT} s, got {duration}")
    commands = np.stack([_sample_commands(command_count, generator) for _ in TERRAINS], axis=1)
    states = _integrate_dynamics(commands, generator)
    states += SENSOR_DRIFT * _sample_correlated_noise(states.shape, 0.5, generator)
    states += SENSOR_NOISE * generator.standard_normal(states.shape)

    yaw = ODOMETRY_DT * states[..., 2].cumsum(0)
    heading = np.exp(1j * yaw)
    position = ODOMETRY_DT * (heading * (states[..., 0] + 1j * states[..., 1])).cumsum(0)
    pose = np.stack([position.real, position.imag, np.angle(heading)], axis=-1)
    return np.concatenate([pose, states], axis=-1), commands


def _sample_commands(command_count: int, generator: np.random.Generator) -> np.ndarray:
    """A joystick that moves to a new position every second or two. Each axis is often centred or at its limit."""
    times = COMMAND_DT * np.arange(command_count)
    commands = np.empty((command_count, 2))
    for axis, mean in enumerate([0.5, 0.0]):
        positions = generator.normal(mean, 0.7, command_count).clip(-1, 1)
        positions[generator.random(command_count) < 0.2] = 0
        move_durations = generator.uniform(0.15, 0.6, command_count)
        hold_durations = generator.gamma(2.0, 0.7, command_count)
        knot_times = np.column_stack([move_durations, hold_durations]).cumsum()
        commands[:, axis] = np.interp(times, np.r_[0, knot_times], np.r_[0, positions.repeat(2)])
    return MAX_COMMAND * commands


def _sample_correlated_noise(
    shape: tuple[int, ...], time_constant: float, generator: np.random.Generator
) -> np.ndarray:
    """An Ornstein-Uhlenbeck process of unit variance along the first axis, at steps of ODOMETRY_DT."""
    decay = np.exp(-ODOMETRY_DT / time_constant)
    noise = generator.standard_normal(shape)
    noise[1:] *= np.sqrt(1 - decay**2)
    for step in range(1, len(noise)):
        noise[step] += decay * noise[step - 1]
    return noise


def _integrate_dynamics(commands: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns the true states `[steps, terrains, 3]` of a rigid body on four tyres with saturating forces."""
    friction, slip_speed, rolling_resistance, motor_lag, roughness = np.array(list(TERRAINS.values())).T[..., None]
    target_speeds = commands[..., :1] - commands[..., 1:] * WHEEL_POSITIONS.imag
    target_speeds = target_speeds.repeat(STEPS_PER_COMMAND, axis=0)
    shape = target_speeds.shape  # [steps, terrains, wheels]
    delay_steps = round(ACTUATOR_DELAY / ODOMETRY_DT)
    target_speeds = np.pad(target_speeds, [(delay_steps, 0), (0, 0), (0, 0)])

    # Forces are per unit of the robot's mass.
    wheel_load = GRAVITY / len(WHEEL_POSITIONS)
    force_limits = wheel_load * friction * np.exp(0.25 * _sample_correlated_noise(shape, 1.0, generator))
    bumps = wheel_load * roughness * (_sample_correlated_noise((*shape, 2), 0.2, generator) @ [1, 1j])
    lever_arms = 1j * WHEEL_POSITIONS
    yaw_gains = lever_arms.conj()[:, None] / GYRATION_RADIUS**2

    wheel_speeds = np.zeros(shape[1:])
    velocity = np.zeros((shape[1], 1), dtype=complex)
    yaw_rate = np.zeros((shape[1], 1))
    velocities = []
    yaw_rates = []
    for step in range(shape[0]):
        velocities.append(velocity)
        yaw_rates.append(yaw_rate)
        wheel_accelerations = (target_speeds[step] - wheel_speeds) / motor_lag
        wheel_speeds += ODOMETRY_DT * wheel_accelerations.clip(-MAX_WHEEL_ACCELERATION, MAX_WHEEL_ACCELERATION)
        ground_velocities = velocity + yaw_rate * lever_arms
        slip = wheel_speeds - ground_velocities
        forces = force_limits[step] * slip / np.hypot(abs(slip), slip_speed)
        forces += bumps[step] * np.tanh(abs(ground_velocities)) / np.tanh(1)
        acceleration = forces.sum(1, keepdims=True) - rolling_resistance * velocity
        # The body frame turns under the velocity.
        velocity = (velocity + ODOMETRY_DT * acceleration) * np.exp(-1j * ODOMETRY_DT * yaw_rate)
        yaw_rate = yaw_rate + ODOMETRY_DT * (forces @ yaw_gains).real
    return np.concatenate([np.real(velocities), np.imag(velocities), yaw_rates], axis=-1)


def _record_stream(
    values: np.ndarray, start_time: float, dt: float, burst_size: int, generator: np.random.Generator
) -> np.ndarray:
    """Prepends arrival times to `values`, which are sampled every `dt`, then repeats and drops rows."""
    indices = np.arange(len(values))
    sample_times = dt * indices
    arrival_times = sample_times + generator.exponential(5e-4, len(values))

    # In a fifth of the 5 s intervals, messages are buffered and arrive `burst_size` at a time, 10 µs apart.
    interval_indices = (sample_times // 5).astype(int)
    is_buffered = (generator.random(interval_indices[-1] + 1) < 0.2)[interval_indices]
    burst_offsets = indices % burst_size
    burst_times = dt * (indices - burst_offsets + burst_size - 1) + 1e-5 * burst_offsets
    arrival_times = np.where(is_buffered, burst_times, arrival_times)

    copy_counts = generator.choice(3, len(values), p=[0.002, 0.988, 0.01])
    dropout_count = round(sample_times[-1] / 120)
    for dropout_start in generator.uniform(0, sample_times[-1], dropout_count):
        dropout_end = dropout_start + generator.uniform(1, 3)
        copy_counts[(sample_times > dropout_start) & (sample_times < dropout_end)] = 0
    return np.column_stack([start_time + arrival_times, values]).repeat(copy_counts, axis=0)
