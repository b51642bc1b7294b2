"""Runs the accuracy studies, and prints each figure's median and range over the seeds."""

import argparse
from statistics import median
from typing import Any

import torch

from fe_fast.demos import systems

from .families import FamilyStudy, SpiralStudy
from .noise import NoiseStudy
from .published import GLYCOLYTIC_OSCILLATOR, LOTKA_VOLTERRA
from .robot import RobotStudy

STUDIES: dict[str, Any] = {
    "five-runs": FamilyStudy(five_runs=True),
    "van-der-pol": FamilyStudy(),
    "duffing": FamilyStudy(systems.duffing),
    "lotka-volterra": FamilyStudy(systems.lotka_volterra, x0_range=(0.5, 2.5), test_x0=(1.0, 2.0)),
    "noise": FamilyStudy(noise=0.01),
    "states-x1000": FamilyStudy(five_runs=True, state_scale=1000),
    "time-x0.001": FamilyStudy(five_runs=True, time_scale=0.001),
    "spiral": SpiralStudy(),
    "process-noise-0.5": NoiseStudy(process_noise=0.5),
    "process-noise-1": NoiseStudy(process_noise=1),
    "measurement-noise": NoiseStudy(measurement_noise=0.3),
    "both-noises": NoiseStudy(process_noise=0.5, measurement_noise=0.2),
    "ground-robot": RobotStudy(),
    "ground-robot-history": RobotStudy(control_history=3),
    "coda-lotka-volterra": LOTKA_VOLTERRA,
    "coda-glycolytic": GLYCOLYTIC_OSCILLATOR,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0, help="use 100 or more to choose settings")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers that need training")
    options = parser.parse_args()
    if unknown_studies := set(options.studies) - set(STUDIES):
        parser.error(f"unknown studies: {', '.join(unknown_studies)}; expected any of {', '.join(STUDIES)}")
    for name in options.studies:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        results = [STUDIES[name].compute_metrics(seed, not options.no_peers) for seed in seeds]
        print(f"{name}: median (min to max) of {options.seeds} seeds, on {torch.get_num_threads()} threads")
        for metric in results[0]:
            values = [result[metric] for result in results]
            print(f"  {metric}: {median(values):.3g} ({min(values):.3g} to {max(values):.3g})", flush=True)


if __name__ == "__main__":
    main()
