"""Models whose class is not known beforehand: from a file, or from a caller."""

import torch

from . import storage
from .context_ode import ContextODE
from .family import UNTRAINED_MESSAGE
from .function_encoder import FunctionEncoder
from .neural_ode import NeuralODE

Model = FunctionEncoder | ContextODE | NeuralODE
_MODEL_CLASSES: dict[str, type[Model]] = {
    FunctionEncoder.KIND: FunctionEncoder,
    ContextODE.KIND: ContextODE,
    NeuralODE.KIND: NeuralODE,
}


def load_model(path: storage.FilePath, device: torch.device | str = "cpu") -> Model:
    """Opens a saved model or a training checkpoint, as the class that wrote it."""
    model_file = storage.read_model_file(path)
    if model_file.model not in _MODEL_CLASSES:
        raise ValueError(f"{path} holds a {model_file.model}; expected one of {', '.join(_MODEL_CLASSES)}")
    return _MODEL_CLASSES[model_file.model].from_model_file(model_file, path).to(device)


def validate_model_type(model: object) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a FunctionEncoder, a ContextODE or a NeuralODE, got a {type(model).__name__}")


def validate_trained_model(model: Model) -> None:
    validate_model_type(model)
    if not model.calibration.is_trained:
        raise ValueError(UNTRAINED_MESSAGE)
