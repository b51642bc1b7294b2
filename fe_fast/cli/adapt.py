"""`fe-fast adapt`."""

import argparse
import json
from typing import Any

import torch

from ..data.gaps import cut_gaps
from ..evaluation.residuals import measure_residual
from ..evaluation.scoring import fit_systems
from ..evaluation.split import count_steps_within, keep_first_steps
from ..models.family import Family
from ..models.loading import load_model
from ..models.storage import write_atomically
from . import arguments, logs
from .coefficients import encode_coefficients
from .output import EXIT_POOR_FIT, check_outputs, print_json, print_status, show_warning


def add_parser(subparsers: Any) -> None:
    summary = "fit a model's coefficients to the logs of one system"
    parser = subparsers.add_parser("adapt", help=summary, description=summary)
    parser.set_defaults(run=run_adapt)
    arguments.add_model_argument(parser)
    parser.add_argument(
        "logs", nargs="+", type=arguments.parse_path, metavar="LOG", help="the system's files or directories"
    )
    parser.add_argument(
        "-o", "--out", type=arguments.parse_path, metavar="FILE", help="the JSON file of coefficients to write"
    )
    parser.add_argument(
        "--duration", type=arguments.parse_positive, metavar="SECONDS", help="use only the start of the logs"
    )
    parser.add_argument("--strict", action="store_true", help=f"exit with {EXIT_POOR_FIT} if the system is flagged")
    arguments.add_common_arguments(parser)
    logs.add_log_arguments(parser)


@torch.no_grad()
def run_adapt(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    check_outputs([options.out], options.overwrite, [options.model, *options.logs])
    model = load_model(options.model, options.device)
    if not isinstance(model, Family):
        raise ValueError(f"{options.model} holds a {model.KIND}, which has no coefficients to adapt")
    log_format = logs.resolve_log_format(model, options)
    systems = logs.read_one_system(options.logs, log_format, options)
    with logs.name_indices(list(systems), log_format):
        system = cut_gaps(model.read_trajectories(*logs.nest_logs(systems)), model.time_scale)
        if options.duration is not None:
            step_count = count_steps_within(system, options.duration)
            if step_count == 0:
                raise ValueError(f"--duration {options.duration:g} is shorter than one step of {log_format.dt:g} s")
            system = keep_first_steps(system, step_count)
        (fit,) = fit_systems(model, [system])
    residual, duration = measure_residual(model, system, fit.coefficients), float(system.dt.sum())

    details = {"duration": duration, "residual": residual.ratio, "is_flagged": residual.is_flagged}
    content = encode_coefficients(model, options.model, fit) | details
    if options.out:
        write_atomically(options.out, (json.dumps(content, allow_nan=False) + "\n").encode())
        print_status(options, f"Wrote {options.out}")
    if options.json:
        print_json(content)
    else:
        run_count = sum(map(len, systems.values()))
        print(f"Adapted on {duration:.4g} s of {run_count} run{'s' * (run_count > 1)}.")
        print(f"The residual is {residual.ratio:.2f} times that of training.")
        for row in fit.coefficients.tolist():
            print("Coefficients:", *(f"{value:.6g}" for value in row))
    if residual.is_flagged:
        show_warning(f"the system {residual.describe_cause([*log_format.states, *log_format.controls])}")
        if options.strict:
            parser.exit(EXIT_POOR_FIT)
