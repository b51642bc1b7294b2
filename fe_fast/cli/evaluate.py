"""`fe-fast evaluate`."""

import argparse
from typing import Any

from ..evaluation.report import Report
from ..evaluation.scoring import evaluate
from ..evaluation.text import escape_text
from ..models.loading import Model, load_model
from . import arguments, logs
from .output import EXIT_POOR_FIT, check_outputs, print_json, print_status

DEFAULT_HORIZON = 10


def add_parser(subparsers: Any) -> None:
    summary = "adapt on the start of each system's logs, and score predictions of the rest"
    parser = subparsers.add_parser("evaluate", help=summary, description=summary)
    parser.set_defaults(run=run_evaluate)
    arguments.add_model_argument(parser)
    add_log_directory_argument(parser)
    parser.add_argument("--systems", nargs="+", metavar="NAME", help="the subdirectories to score (default: all)")
    add_evaluation_arguments(parser, "as in training")
    adaptation = parser.add_mutually_exclusive_group()
    adaptation.add_argument(
        "--adapt-fraction",
        type=arguments.parse_fraction,
        metavar="FRACTION",
        help="of each system's steps to adapt on (default: a third)",
    )
    adaptation.add_argument(
        "--adapt-duration", type=arguments.parse_positive, metavar="SECONDS", help="to adapt on, instead of a fraction"
    )
    arguments.add_common_arguments(parser)
    logs.add_log_arguments(parser)


def add_log_directory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log_directory",
        type=arguments.parse_path,
        metavar="LOG_DIRECTORY",
        help="with one subdirectory for each system; or the logs of a single system",
    )


def add_evaluation_arguments(parser: argparse.ArgumentParser, default_horizon: str) -> None:
    parser.add_argument(
        "--horizon",
        type=arguments.parse_count,
        metavar="STEPS",
        help=f"of each prediction (default: {default_horizon})",
    )
    parser.add_argument(
        "--figure", type=arguments.parse_figure_path, metavar="FILE", help="draw the evaluation as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help=f"exit with {EXIT_POOR_FIT} unless the model beats no change and ARX on each system, and flags none",
    )


def run_evaluate(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    check_outputs([options.figure], options.overwrite, [options.model])
    model = load_model(options.model, options.device)
    log_format, stored = logs.resolve_log_format(model, options), model.log_format or {}
    paths = logs.find_system_paths(options.log_directory, log_format)
    if options.systems:
        logs.check_system_names("--systems", options.systems, list(paths))
        paths = {name: paths[name] for name in options.systems}
    systems = logs.read_systems(paths, log_format, options)
    horizon = options.horizon or stored.get("horizon", DEFAULT_HORIZON)
    adaptation = {"adapt_fraction": options.adapt_fraction, "adapt_duration": options.adapt_duration}
    report = evaluate_logs(model, systems, log_format, horizon, options, **adaptation)
    seen_names = [name for name in systems if name in stored.get("training_systems", ())]
    note = ""
    if seen_names:
        note = f"The model was trained on systems named {', '.join(seen_names)}, so their scores may be optimistic."
    present_report(report, note, {"training_systems": seen_names}, options, parser)


def evaluate_logs(
    model: Model,
    systems: logs.Systems,
    log_format: logs.LogFormat,
    horizon: int,
    options: argparse.Namespace,
    **adaptation: float | None,
) -> Report:
    labels = {"state_names": log_format.states, "control_names": log_format.controls}
    settings: dict[str, Any] = labels | adaptation | {"progress": not options.quiet}
    with logs.name_indices(list(systems), log_format):
        return evaluate(model, *logs.nest_logs(systems), horizon, system_names=list(systems), **settings)


def present_report(
    report: Report, note: str, details: dict[str, Any], options: argparse.Namespace, parser: argparse.ArgumentParser
) -> None:
    """`note` qualifies the scores, and `details` are further entries of the JSON form."""
    if options.json:
        print_json(details | {"note": note} | report.to_dict())
    else:
        print(f"{report}\n{escape_text(note)}".rstrip(), flush=True)
    if options.figure:
        report.plot(options.figure)
        print_status(options, f"Wrote {options.figure}")
    if options.strict and (report.flagged_systems or not report.beats_baselines):
        parser.exit(EXIT_POOR_FIT)
