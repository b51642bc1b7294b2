"""`fe-fast train`."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch

from ..data.trajectories import nest_runs
from ..evaluation.split import split_system
from ..models.context_ode import ContextODE
from ..models.function_encoder import FunctionEncoder
from ..training.ranks import Ranks
from ..training.train import train
from . import arguments, logs
from .evaluate import (
    DEFAULT_HORIZON,
    add_evaluation_arguments,
    add_log_directory_argument,
    evaluate_logs,
    present_report,
)
from .holdout import MIN_SYSTEM_COUNT, Holdout, choose_holdout
from .output import check_outputs, print_status

CHECKPOINT_SUFFIX = ".checkpoint"
MAX_SEED = 2**63


def add_parser(subparsers: Any) -> None:
    summary = "train a model on a directory of logs, and evaluate it on held-out data"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    parser.set_defaults(run=run_train)
    add_log_directory_argument(parser)
    parser.add_argument(
        "-o", "--out", type=arguments.parse_path, required=True, metavar="FILE", help="the model file to write"
    )
    parser.add_argument(
        "--held-out",
        nargs="*",
        metavar="NAME",
        help="the systems to evaluate on and not train on; without names, the last fifth of every system "
        f"(default: a fifth of the systems if there are {MIN_SYSTEM_COUNT} or more, and otherwise the last fifth)",
    )
    parser.add_argument("--resume", action="store_true", help=f"continue from FILE{CHECKPOINT_SUFFIX} if it exists")
    add_evaluation_arguments(parser, str(DEFAULT_HORIZON))
    arguments.add_common_arguments(parser)
    logs.add_log_arguments(parser, is_training=True)

    group = parser.add_argument_group("model and training")
    count: dict[str, Any] = {"type": arguments.parse_count, "metavar": "N"}
    natural: dict[str, Any] = {"type": arguments.make_integer_parser(0), "metavar": "N", "default": 0}
    group.add_argument(
        "--model",
        choices=["function-encoder", "context"],
        default="function-encoder",
        help="a FunctionEncoder (the default) or a ContextODE",
    )
    group.add_argument("--n-basis", help="the number of nets of a function encoder", **count)
    group.add_argument("--context-dim", help="the size of the context, for --model context", **count)
    group.add_argument("--hidden", nargs="+", help="the widths of the hidden layers", **count)
    group.add_argument("--control-history", help="earlier controls that the nets see, for lag and delay", **natural)
    group.add_argument(
        "--ignored", nargs="+", default=[], metavar="COLUMN", help="states that the dynamics do not depend on"
    )
    group.add_argument("--steps", help="training steps (default: until the validation error stops falling)", **count)
    group.add_argument("--learning-rate", type=arguments.parse_positive, metavar="RATE")
    group.add_argument("--seed", help="for the weights and the batches (default: 0)", **natural)


def run_train(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    _check_options(options, parser)
    ranks = Ranks()
    options.quiet |= ranks.rank != 0
    checkpoint = Path(f"{options.out}{CHECKPOINT_SUFFIX}")
    ranks.run_on_main_rank(lambda: _check_outputs(options, checkpoint))

    log_format = logs.LogFormat(**logs.get_given_format(options))
    paths = logs.find_system_paths(options.log_directory, log_format)
    holdout = choose_holdout(list(paths), options.held_out)
    systems = logs.read_systems(paths, log_format, options)
    runs = [run for system_runs in systems.values() for run in system_runs]
    angles = sorted({index for run in runs for index in run.angles})
    log_format = log_format._replace(dt=runs[0].dt, angles=[log_format.states[index] for index in angles])
    horizon = options.horizon or DEFAULT_HORIZON

    model = _build_model(options, log_format, angles)
    model.log_format = log_format._asdict() | {"horizon": horizon, "training_systems": holdout.training_systems}
    data = _select_training_data(model, systems, holdout, log_format, horizon)
    print_status(options, f"Training on {', '.join(holdout.training_systems)}, at dt = {log_format.dt:.6g} s.")
    ranks.run_on_main_rank(lambda: None if options.resume else checkpoint.unlink(missing_ok=True))
    try:
        with logs.name_indices(holdout.training_systems, log_format):
            settings = {"steps": options.steps, "learning_rate": options.learning_rate, "checkpoint": checkpoint}
            losses = train(model, *data, progress=not options.quiet, **settings)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Run the same command with --resume to continue.")
        raise
    if ranks.rank != 0:
        return
    model.save(options.out)
    checkpoint.unlink()
    print_status(options, f"Wrote {options.out}")

    scored = {name: systems[name] for name in holdout.scored_systems}
    try:
        report = evaluate_logs(model, scored, log_format, horizon, options, adapt_fraction=holdout.adapt_fraction)
    except ValueError as error:
        error.add_note(f"only the evaluation failed, and the model is in {options.out}")
        raise
    details = {"model": str(options.out), "steps": len(losses), "training_systems": holdout.training_systems}
    present_report(report, holdout.description, details, options, parser)


def _check_options(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    for option, names in ("--angles", options.angles or []), ("--ignored", options.ignored):
        if not set(names) <= set(options.states):
            parser.error(f"{option} must be among --states {options.states}, got {names}")
    if options.n_basis and options.model == "context":
        parser.error("--n-basis is for --model function-encoder; a context model takes --context-dim")
    if options.context_dim and options.model != "context":
        parser.error("--context-dim needs --model context")
    if options.control_history and not options.controls:
        parser.error("--control-history needs --controls")
    if options.seed >= MAX_SEED:
        parser.error(f"--seed must be below {MAX_SEED}, got {options.seed}")


def _check_outputs(options: argparse.Namespace, checkpoint: Path) -> None:
    check_outputs([options.out, options.figure], options.overwrite, [options.log_directory])
    if checkpoint.exists() and not (options.resume or options.overwrite):
        raise FileExistsError(
            f"{checkpoint} holds an unfinished training; pass --resume to continue it, or --overwrite to start again"
        )


def _build_model(
    options: argparse.Namespace, log_format: logs.LogFormat, angles: list[int]
) -> FunctionEncoder | ContextODE:
    device = options.device
    if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:  # under torchrun, one GPU for each process
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    sizes = {name: getattr(options, name) for name in ("n_basis", "context_dim", "hidden") if getattr(options, name)}
    model_class = ContextODE if options.model == "context" else FunctionEncoder
    torch.manual_seed(options.seed)
    return model_class(
        len(log_format.states),
        len(log_format.controls),
        angles=angles,
        control_history=options.control_history,
        ignored=[log_format.states.index(name) for name in options.ignored],
        **sizes,
    ).to(device)


def _select_training_data(
    model: FunctionEncoder | ContextODE,
    systems: logs.Systems,
    holdout: Holdout,
    log_format: logs.LogFormat,
    horizon: int,
) -> tuple[list, list, list | None]:
    """It also validates and splits the held-out data, so that a fault there shows before training."""
    with logs.name_indices(list(systems), log_format):
        data = model.read_trajectories(*logs.nest_logs(systems), checks_range=False)
    parts = dict(zip(systems, data.split_systems(), strict=True))
    for name in holdout.scored_systems:
        parts[name] = split_system(parts[name], name, horizon, holdout.adapt_fraction, None).adaptation
    return nest_runs([parts[name] for name in holdout.training_systems])
