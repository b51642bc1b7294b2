"""Adaptive steps for each sample, in PyTorch. It waits for the device after each attempt."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..core.operands import Operands
from ..core.problem import Grid, Problem, StepControl
from .pure_torch import (
    Basis,
    compute_stage_derivatives,
    compute_weighted_sum,
    evaluate_mixed_field,
    get_physics,
    get_widest_float,
    mix_nets,
    unbind_steps,
)
from .pure_torch_probe import Probe


def _compute_error_norm(x: Tensor, x_next: Tensor, estimate: Tensor, control: StepControl) -> Tensor:
    """`[..., 1]`: the RMS error relative to the tolerance, or NaN if `x_next` is not finite."""
    tolerance = control.atol + control.rtol * x.abs().maximum(x_next.abs()).to(get_widest_float(x.device))
    ratios = torch.where(estimate == 0, 0, estimate / tolerance)
    ratios = torch.where(x_next.isfinite(), ratios, torch.nan)
    return ratios[0].square().mean(-1, keepdim=True).sqrt()


def _update_proposal(proposal: Tensor, step_size: Tensor, error: Tensor, order: int, control: StepControl) -> Tensor:
    """The length of the next step, after one of `step_size`."""
    factor = torch.where(error.isnan(), 0, control.safety * error ** (-1 / order))
    updated = step_size * factor.clamp(control.min_factor, control.max_factor)
    # A step that the end of the interval cut short must not shrink the proposal.
    return torch.where((error <= 1) & (factor >= control.max_factor), proposal.maximum(updated), updated)


def _solve_intervals(
    basis: Basis, problem: Problem, operands: Operands, control: StepControl, is_differentiated: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each interval, the states at its end and each attempt's fraction of it, `[..., attempts]`.

    A rejected attempt has the fraction 0. A sample that has failed has one NaN, followed by zeros.
    """
    tableau = problem.tableau
    x = operands.x.expand(1, *problem.batch, -1)
    proposal = x.new_full((*problem.batch, 1), torch.inf, dtype=get_widest_float(x.device))
    has_failed = torch.zeros_like(proposal, dtype=torch.bool)
    mix = partial(mix_nets, coefficients=operands.coefficients)
    field = partial(evaluate_mixed_field, basis, mix, get_physics(problem))
    probe = Probe(field, tableau, control, x, operands.start is not None) if is_differentiated else None
    evaluate_field: Basis = field if probe is None else probe.evaluate_field

    for span, start, controls in unbind_steps(problem, operands):
        length = span.abs().to(proposal.dtype)
        elapsed = torch.zeros_like(proposal)  # as a fraction of the interval
        accepted_fractions: list[Tensor] = []
        is_active = ~has_failed
        if probe is not None:
            probe.reset()
        while is_active.any():
            remaining, proposed_fraction = 1 - elapsed, proposal / length
            # Cap a non-final step at half the remaining interval, to avoid a tiny final dt.
            fraction = torch.where(proposed_fraction >= remaining, remaining, proposed_fraction.minimum(remaining / 2))
            fraction = torch.where(is_active, fraction, 0)
            dt = fraction.to(x.dtype) * span
            time = None if start is None else (start + elapsed * span).to(x.dtype)
            derivatives = compute_stage_derivatives(evaluate_field, tableau, x, dt, time, controls)
            x_next = x + dt * compute_weighted_sum(tableau.b, derivatives)
            error = _compute_error_norm(x, x_next, dt * compute_weighted_sum(tableau.error, derivatives), control)
            if probe is not None:
                error = probe.compute_error(dt, fraction, error)
                probe.advance(is_active & (error <= 1))

            is_accepted = is_active & (error <= 1)
            accepted_fractions.append(torch.where(is_accepted, fraction, 0))
            updated = _update_proposal(proposal, fraction * length, error, tableau.order, control)
            proposal = torch.where(is_active, updated, proposal)
            advanced = torch.where(fraction == remaining, 1, elapsed + fraction)
            elapsed = torch.where(is_accepted, advanced, elapsed)

            is_too_short = ~(proposal > control.min_fraction * length)
            limit_reached = is_too_short | (len(accepted_fractions) >= control.max_steps)
            has_failed = has_failed | (is_active & (elapsed < 1) & limit_reached)
            x = torch.where(has_failed, torch.nan, torch.where(is_accepted, x_next, x))
            is_active = ~has_failed & (elapsed < 1)
        failure_marker = torch.where(has_failed, torch.nan, torch.zeros_like(proposal))
        yield x[0], torch.cat([failure_marker, *(~has_failed * fraction for fraction in accepted_fractions)], -1)


def solve_adaptive(basis: Basis, problem: Problem, operands: Operands, control: StepControl) -> Tensor:
    intervals = enumerate(_solve_intervals(basis, problem, operands, control), start=1)
    saved = [x for point, (x, _) in intervals if point % problem.save_every == 0]
    return torch.stack([operands.x.expand(*problem.batch, -1), *saved], dim=-2)


def choose_steps(
    basis: Basis, problem: Problem, operands: Operands, control: StepControl, is_differentiated: bool
) -> Grid:
    """With `is_differentiated`, the steps are accurate for the solution's derivatives too."""
    fractions = []
    for _, steps in _solve_intervals(basis, problem, operands, control, is_differentiated):
        # Moves the accepted attempts to the front, and keeps as many as any sample has.
        is_rejected = steps == 0
        count = int((~is_rejected).sum(-1).max()) if steps.numel() else 1
        fractions.append(steps.gather(-1, is_rejected.to(torch.uint8).argsort(dim=-1, stable=True)[..., :count]))
    counts = torch.tensor([0] + [steps.shape[-1] for steps in fractions], device=operands.x.device)
    return Grid(
        torch.cat(fractions, -1).detach().to(operands.x.dtype), torch.repeat_interleave(counts[1:]), counts.cumsum(0)
    )
