"""The entry point of training."""

from collections.abc import Callable
from copy import deepcopy
from math import inf
from typing import Any, Literal

import torch

from ..core.arguments import validate_integer, validate_number
from ..data.trajectories import Trajectories
from ..models.dynamics import Dynamics
from ..models.loading import validate_model_type
from ..models.neural_ode import NeuralODE
from ..models.storage import FilePath
from ..ops.autograd import disable_autocast
from ..ops.shooting import group_ranges
from . import groups, windows
from .calibration import set_time_scales
from .checkpoint import StartingPoint, hash_trajectories, read_checkpoint, resume_from, start_afresh
from .loop import TrainingLoop
from .ranks import Ranks
from .selection import Selection
from .state import TrainingMethod, TrainingSettings
from .validation import hold_out_blocks, split_validation_data

LOSSES = ("integral", "shooting")
DEFAULT_GROUP_SIZE = 5  # of a family under the shooting loss


def train(
    model: Dynamics,
    states: Any,
    times: Any,
    controls: Any = None,
    progress: bool = True,
    *,
    validation: tuple[Any, ...] | Literal[False] | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    loss: str | None = None,
    group_size: int | None = None,
    continuity_term: float | None = None,
    rescale: bool = True,
    checkpoint: FilePath | None = None,
    callback: Callable[[int, float], object] | None = None,
) -> list[float]:
    """Trains the model in place, and returns the losses. However it ends, the model has the best weights so far.

    Args:
        states: `[T, d]` for one run, `[S, T, d]` for S systems or `[S, R, T, d]` for R runs of each; or lists,
            `[system][run]`, of any lengths. Tensors or anything that NumPy reads. A `NeuralODE` pools all runs.
        times: `[T]` for all runs, or nested like the states. They must increase.
        controls: `[T - 1, m]` or `[T, m]` for all runs, or nested like the states. Each is held until the next time.
        validation: `(states, times)` or `(states, times, controls)`, which select the best weights and stop training
            early. By default blocks of the training data do, for as long as it shows noise. False turns that off.
        steps: At most 2500 by default; a number that is given is cut short only by `validation` data that is given.
            For a `NeuralODE` under "shooting", 300 for Adam and for each group size.
        loss: "integral" integrates the model over random windows, and compares that with the recording. "shooting" is
            multiple shooting, and is the default for a `NeuralODE` on data that is smooth or very short.
        group_size, continuity_term: Imply loss="shooting". By default a `NeuralODE`'s groups grow, and the term is 0.
        rescale: Whether a model's first training takes its units from the data, and later ones check them.
        checkpoint: A file to keep the state in. If it exists, training resumes from it.
        callback: Called with the number of losses so far and the latest, while the model has the weights that gave it.
    """
    _check_model(model)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the step count and the loss, got {callback!r}")
    ranks = Ranks()
    with torch.no_grad():
        data = model.read_trajectories(states, times, controls, checks_range=False)
        validation_data = _read_validation(model, validation)
    file = ranks.run_on_main_rank(lambda: read_checkpoint(checkpoint, data))
    if not loss and group_size is None and continuity_term is None:
        loss = _choose_loss(model, data, file and file.training)
    settings = _resolve_settings(model, data, loss, steps, learning_rate, group_size, continuity_term, validation)

    # A checkpoint resumes only with the same data and settings. More steps continue it.
    identity = {
        "data": hash_trajectories(data),
        "validation": validation if validation_data is None else hash_trajectories(validation_data),
        "settings": {name: getattr(settings, name) for name in ("loss", "group_size", "continuity_term")},
        "learning_rate": None if learning_rate is None else settings.learning_rate,
        "rescale": bool(rescale),
    }
    description = identity, settings, model.config
    if any(other != description for other in ranks.all_gather(description)):
        raise ValueError("every rank must pass the same model, data and settings; train shards the windows itself")

    def find_start() -> StartingPoint:
        if file is not None and checkpoint is not None:
            return resume_from(file, checkpoint, model, identity, settings.steps)
        return start_afresh(_fit_units(model, data, rescale))

    is_main_rank = ranks.rank == 0
    loop = TrainingLoop(
        model, ranks.run_on_main_rank(find_start), identity, checkpoint if is_main_rank else None, callback
    )
    with torch.no_grad():
        scaled = model.scale_trajectories(data)
        training_data, scorer = scaled, None
        if validation_data is not None:
            scorer = split_validation_data(model, model.scale_trajectories(validation_data))
        elif validation is None and not _trains_by_stages(model, settings.loss):
            training_data, scorer = hold_out_blocks(model, scaled)
        selection = Selection(model, scaled, training_data, scorer, settings.steps)
    with torch.enable_grad(), disable_autocast(model.net.weight):
        method: TrainingMethod
        if _trains_by_stages(model, settings.loss):
            method = groups.GroupTraining(model, selection, settings)
        else:
            has_callback = any(ranks.all_gather(callback is not None))
            method = windows.WindowTraining(model, selection, settings, ranks, loop.state, has_callback)
        loop.run(method, progress and is_main_rank)
    return loop.losses


def _check_model(model: Any) -> None:
    validate_model_type(model)
    if torch.is_inference_mode_enabled() or model.net.weight.is_inference():
        raise RuntimeError(
            "train needs gradients, and it was called or the model was made under torch.inference_mode(); "
            "do both outside that block"
        )
    if not model.net.weight.requires_grad:
        raise ValueError("the model's weights are frozen; call model.requires_grad_() first")


def _read_validation(model: Dynamics, validation: Any) -> Trajectories | None:
    if validation is None or validation is False:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError(
            "validation must be (states, times), (states, times, controls), None or False, "
            f"got a {type(validation).__name__}"
        )
    states, times, controls = (*validation, None)[:3]
    try:
        return model.read_trajectories(states, times, controls, checks_range=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"validation {error}") from None


def _fit_units(model: Dynamics, data: Trajectories, rescale: bool) -> Dynamics:
    """A copy of the model that has its units, so that an error leaves the model itself as it was."""
    if model.calibration.is_trained:
        if rescale and model.scaling.is_fitted:
            model.scaling.check_units(data, model.calibration)
        return model
    model = deepcopy(model)
    if rescale:
        model.scaling.fit_units(data, model.MAX_SCALED_STATE)
    set_time_scales(model, data, rescale)
    return model


def _choose_loss(model: Dynamics, data: Trajectories, stored_identity: Any) -> str:
    if not isinstance(model, NeuralODE):
        return "integral"
    if stored_identity:  # it resumes as it began
        return stored_identity["settings"]["loss"]
    return "shooting" if groups.suits_full_batch(model, data) else "integral"


def _trains_by_stages(model: Dynamics, loss: str) -> bool:
    return loss == "shooting" and isinstance(model, NeuralODE)


def _resolve_settings(
    model: Dynamics,
    data: Trajectories,
    loss: str | None,
    steps: int | None,
    learning_rate: float | None,
    group_size: int | None,
    continuity_term: float | None,
    validation: Any,
) -> TrainingSettings:
    has_shooting_options = group_size is not None or continuity_term is not None
    loss = loss or "shooting"
    if loss not in LOSSES or (has_shooting_options and loss != "shooting"):
        raise ValueError(
            f'loss must be one of {list(LOSSES)}, and "shooting" with a group_size or continuity_term, got {loss!r}'
        )
    defaults = groups if _trains_by_stages(model, loss) else windows
    stops_early = steps is None or bool(validation)
    steps = defaults.STEPS if steps is None else validate_integer("steps", steps)
    if learning_rate is None:
        learning_rate = defaults.LEARNING_RATE * (windows.get_length_factor(steps) if defaults is windows else 1)
    learning_rate = validate_number("learning_rate", learning_rate)
    continuity_term = validate_number("continuity_term", continuity_term or 0)
    if not 0 < learning_rate < inf or not 0 <= continuity_term < inf:
        raise ValueError(
            f"learning_rate must be positive and continuity_term at least 0, got {learning_rate} and {continuity_term}"
        )
    max_group_size = int(data.get_segment_lengths().max())
    if group_size is not None:
        group_size = validate_integer("group_size", group_size, 2)
        group_ranges(max_group_size, group_size)  # raises if the size is out of range
    elif loss == "shooting" and not isinstance(model, NeuralODE):
        group_size = min(DEFAULT_GROUP_SIZE, max_group_size)
    return TrainingSettings(loss, steps, learning_rate, group_size, continuity_term, stops_early)
