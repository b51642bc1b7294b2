"""`OnlineEstimator`: agreement with a batch fit, bounded covariance and invalid samples."""

import pytest
import torch

from .compare import assert_near
from .families import build_small_model

DT = 0.05


def predict_next_states(model, x, coefficients, controls):
    return model.rollout(x, [0, DT], coefficients, controls[:, None], final_only=True)


def sample_transitions(model, coefficients, sample_count):
    x, controls = torch.randn(sample_count, 2).double(), torch.randn(sample_count, 1).double()
    return x, predict_next_states(model, x, coefficients, controls), controls


def make_model(**options):
    model = build_small_model(control_dim=1, **options).double().requires_grad_(False)
    model.prior.fit_samples(3 * torch.randn(50, *model.prior.mean.shape), 0)
    model.calibration.process_variance.fill_(5e-5)
    model.calibration.is_trained = True
    return model


@pytest.mark.parametrize("per_dim", [False, True])
@pytest.mark.parametrize("forgetting", [1, 0.9])
def test_matches_batch_fit(per_dim, forgetting, monkeypatch):
    """On scattered transitions with errors no larger than in training, and without the outlier weights, it is RLS."""
    for module in "online", "estimation":
        monkeypatch.setattr(f"fe_fast.models.{module}.OUTLIER_THRESHOLD", 1e15)
    model = make_model(mix="step", per_dim=per_dim)
    x, x_next, controls = sample_transitions(model, torch.randn_like(model.prior.mean), 30)
    x_next += 1e-3 * torch.randn_like(x_next)
    estimator = model.online(forgetting=forgetting)
    for row in range(30):
        coefficients = estimator.update(x[row], x_next[row], DT, controls[row])

    # With mix="step" the increment is linear in the coefficients, so one-hot coefficients give the features.
    one_hots = torch.eye(3).double()[:, None].expand(-1, len(coefficients), -1)
    features = torch.stack([predict_next_states(model, x, one_hot, controls) - x for one_hot in one_hots], -1)
    targets = x_next - x
    weights = forgetting ** torch.arange(29, -1, -1).double() / (DT * model.calibration.process_variance[0])
    dim_groups = [[0], [1]] if per_dim else [[0, 1]]
    for row, dims in enumerate(dim_groups):
        prior_precision = torch.linalg.inv(model.prior.root[row] @ model.prior.root[row].T)
        gram = torch.einsum("n,ndk,ndl->kl", weights, features[:, dims], features[:, dims])
        projected_targets = torch.einsum("n,ndk,nd->k", weights, features[:, dims], targets[:, dims])
        precision = prior_precision + gram
        right_hand_side = prior_precision @ model.prior.mean[row] + projected_targets
        assert_near(coefficients[row], torch.linalg.solve(precision, right_hand_side), 1e-8)
        assert_near(estimator.covariance[row], torch.linalg.inv(precision), 1e-8)
    if forgetting == 1:
        assert_near(coefficients, model.adapt_pairs(x, x_next, DT, controls), 1e-8)


@pytest.mark.parametrize("update_count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_covariance_bounded_for_constant_state(update_count):
    model = make_model()
    estimator = model.online(forgetting=0.95)
    x = torch.tensor([0.3, 0.0])
    control = torch.zeros(1)
    prior_variance = estimator.covariance.diagonal(0, -2, -1)
    for _ in range(update_count):
        coefficients = estimator.update(x, x, DT, control)
    assert coefficients.isfinite().all()
    assert (estimator.covariance.diagonal(0, -2, -1) <= prior_variance).all()

    # Once the state varies, the estimator converges to the same coefficients as a new one.
    system_coefficients = torch.randn(1, 3).double()
    new_estimator = model.online(forgetting=0.95)
    for x, x_next, control in zip(*sample_transitions(model, system_coefficients, 300), strict=True):
        coefficients = estimator.update(x, x_next, DT, control)
        expected = new_estimator.update(x, x_next, DT, control)
    assert_near(coefficients, expected, 1e-5)
    actual_increment = model.rollout(x, [0, DT], coefficients, control[None])[1] - x
    expected_increment = model.rollout(x, [0, DT], system_coefficients, control[None])[1] - x
    assert_near(actual_increment, expected_increment, 0.02)


def test_non_finite_samples_skipped_per_system():
    model = make_model()
    x, x_next, controls = sample_transitions(model, torch.randn(1, 3).double(), 2)
    batched_estimator = model.online(model.prior.mean.expand(2, 1, 3))
    single_estimator = model.online()
    expected = single_estimator.update(x[0], x_next[0], DT, controls[0])
    nan_in_second_system = torch.tensor([[1], [torch.nan]])
    batched_estimator.update(x, x_next * nan_in_second_system, DT, controls)
    batched_estimator.update(x, x_next, torch.tensor([torch.inf, torch.nan]), controls)
    assert batched_estimator.skipped.tolist() == [1, 2]
    assert_near(batched_estimator.coefficients, torch.stack([expected, model.prior.mean]), 1e-12)


def test_invalid_arguments():
    model, x = make_model(), torch.ones(2)
    with pytest.raises(ValueError, match="forgetting must be above 0 and at most 1, got 99"):
        model.online(forgetting=99)
    with pytest.raises(ValueError, match="dt must be positive"):
        model.online().update(x, x, 0, [0])
    with pytest.raises(ValueError, match=r"x must have shape \[2\], got \[1, 2\]"):
        model.online().update(x[None], x[None], DT, [[0]])


@pytest.mark.parametrize("change", [lambda model: model.net.weight.data.add_(1e-3), lambda model: model.float()])
def test_changed_model_is_refused(change):
    model, x = make_model(), torch.ones(2)
    estimator = model.online()
    change(model)
    with pytest.raises(RuntimeError, match="weights have changed since this estimator was made"):
        estimator.update(x, x, DT, [0])


def test_tracks_a_change_of_the_system():
    model, x = make_model(), torch.zeros(2).double()
    estimator = model.online(forgetting=0.95)
    for coefficients in torch.randn(2, 1, 3).double():
        controls = torch.randn(250, 1).double()
        states = model.rollout(x, DT * torch.arange(251).double(), coefficients, controls)
        for x, x_next, control in zip(states, states[1:], controls, strict=False):
            estimator.update(x, x_next, DT, control)
        x, last = states[-1], slice(-20, None)
        assert_near(
            model.rollout(states[-20], DT * torch.arange(20), estimator.coefficients, controls[-19:]),
            states[last],
            5e-3,
        )


def test_windows_restart_alike_in_both_precisions():
    """Six steps make one window, and their fractions sum to 1 only up to rounding."""
    model = make_model()
    controls, fits = torch.randn(30, 1), []
    states = (
        model.rollout(torch.zeros(2), 0.3 * torch.arange(31), torch.randn(1, 3), controls) + torch.randn(31, 2) / 100
    )
    for dtype in torch.float64, torch.float32:
        estimator = model.to(dtype).online()
        for x, x_next, control in zip(states, states[1:], controls, strict=False):
            estimator.update(x, x_next, 0.3, control)
        fits.append(estimator.coefficients)
    assert_near(fits[1], fits[0], 1e-4)


def test_ignored_state_may_be_far_from_training_data():
    model = make_model(ignored=(0,), physics=lambda x, u: (x / 1e4).sin())
    model.scaling.is_fitted.fill_(True)
    estimator = model.online()
    estimator.update([1e3, 0], [1e3, 0.01], DT, [0])
    assert estimator.skipped == 0
