"""`fe-fast demo`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from ..data.logs.tables import import_extra
from ..demos import ground_robot
from .arguments import add_device_argument, make_number_parser, parse_count
from .output import check_outputs


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("demo", help="run a complete job")
    parser.set_defaults(run=run_demo)
    demos = parser.add_subparsers(dest="demo", required=True)

    van_der_pol = demos.add_parser("van-der-pol", help="train a function encoder and adapt it to unseen systems")
    van_der_pol.add_argument(
        "--method",
        choices=["default", "notebook"],
        default="default",
        help="notebook: fit Euler steps with Adam, as the source notebook does",
    )
    _add_common_arguments(van_der_pol, default_seed=42)

    shooting = demos.add_parser("multiple-shooting", help="fit a cubic spiral by single and multiple shooting")
    _add_common_arguments(shooting, default_seed=0)

    robot = demos.add_parser("ground-robot", help="write a simulated robot's logs; train, evaluate, adapt and predict")
    robot.set_defaults(run=run_ground_robot_demo)
    _add_common_arguments(robot, default_seed=0, directory="ground_robot")
    robot.add_argument(
        "--duration",
        type=make_number_parser("from 45 to 3600", lambda value: 45 <= value <= 3600),
        default=ground_robot.DURATION,
        metavar="SECONDS",
        help=f"of each log (default: {ground_robot.DURATION:g})",
    )
    robot.add_argument("--overwrite", action="store_true", help="replace the files of an earlier run")


def run_demo(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    from ..demos import multiple_shooting, van_der_pol  # matplotlib is slow to import

    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot create output directory --out={options.out}: {error}")
    if options.demo == "van-der-pol":
        van_der_pol.run_demo(options.out, options.seed, options.steps, options.method, options.device)
    else:
        multiple_shooting.run_demo(options.out, options.seed, options.steps, options.device)
    print(f"Figures are in {options.out}")


def run_ground_robot_demo(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Prints each command as a user would type it, and runs it."""
    import_extra("pandas", "logs")
    directory = options.out.expanduser()
    logs = directory / "logs"
    outputs = [directory / name for name in ("model.safetensors", "evaluation.png", "ice.json", "prediction.csv")]
    model, figure, coefficients, prediction = outputs
    check_outputs([*outputs, *ground_robot.list_log_paths(logs)], options.overwrite)
    ground_robot.write_logs(ground_robot.simulate_raw_logs(options.duration), logs)
    print(f"Wrote the logs of {len(ground_robot.TERRAINS)} terrains to {logs}")

    columns = ["--states", *ground_robot.STATE_COLUMNS, "--controls", *ground_robot.CONTROL_COLUMNS]
    settings = ["--dt", ground_robot.COMMAND_DT, "--control-history", 3, "--held-out", *ground_robot.TEST_TERRAINS]
    settings += ["--seed", options.seed] if options.seed else []
    settings += ["--steps", options.steps] if options.steps else []
    commands: list[list[object]] = [
        ["train", logs, *columns, *settings, "-o", model, "--figure", figure],
        ["evaluate", model, logs, "--systems", "ice", "--adapt-duration", 30, "--horizon", 20],
        ["adapt", model, logs / "ice", "--duration", 30, "-o", coefficients],
        ["predict", model, logs / "ice", "-c", coefficients, "--horizon", 20, "-o", prediction],
    ]
    shared = ["--overwrite"] * options.overwrite + ["--device", options.device] * (options.device.type != "cpu")
    for command in commands:
        arguments = [str(argument) for argument in (*command, *shared)]
        print(f"\n$ {parser.prog} {shlex.join(arguments)}", flush=True)
        command_options = parser.parse_args(arguments)
        command_options.run(command_options, parser)


def _add_common_arguments(parser: argparse.ArgumentParser, default_seed: int, directory: str = "figures") -> None:
    parser.add_argument("--out", type=Path, default=Path(directory), help=f"output directory (default: {directory})")
    parser.add_argument("--seed", type=int, default=default_seed, help=f"for the weights (default: {default_seed})")
    parser.add_argument("--steps", type=parse_count, help="training steps (default: the method's own)")
    add_device_argument(parser)
