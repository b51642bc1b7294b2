"""Coefficient files: JSON with one system's coefficients, their covariance, and the model that they belong to."""

import json
from pathlib import Path
from typing import Any

import torch

from ..evaluation.predictors import Fit
from ..models.family import Family
from ..training.checkpoint import hash_tensors

FORMAT_NAME, FORMAT_VERSION = "fe_fast coefficients", 1


def compute_model_id(model: Family) -> str:
    """A hash of the weights and the units, which together give coefficients their meaning."""
    scaling = model.scaling
    tensors = model.net.weight, scaling.center, scaling.scale, scaling.time, scaling.gain
    return hash_tensors((tensor.flatten() for tensor in tensors), model.KIND)


def encode_coefficients(model: Family, model_path: Path, fit: Fit) -> dict[str, Any]:
    assert fit.covariance is not None
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "model": model_path.name,
        "model_id": compute_model_id(model),
        "coefficients": fit.coefficients.tolist(),
        "covariance": fit.covariance.tolist(),
    }


def read_coefficients(path: Path, model: Family, model_path: Path) -> Fit:
    """Refuses a file that was made with another model."""
    try:
        content = json.loads(path.read_bytes())
        format_name, version, model_id = (content[key] for key in ("format", "version", "model_id"))
        coefficients, covariance = (
            torch.tensor(content[key], dtype=model.net.weight.dtype) for key in ("coefficients", "covariance")
        )
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not a file from fe-fast adapt: {cause}") from None
    if (format_name, version) != (FORMAT_NAME, FORMAT_VERSION):
        raise ValueError(f"{path} is {format_name!r} version {version}; expected {FORMAT_NAME!r} {FORMAT_VERSION}")
    if model_id != compute_model_id(model):
        raise ValueError(
            f"{path} belongs to another model: {content.get('model')} with id {model_id}, not {model_path} with id "
            f"{compute_model_id(model)}; run fe-fast adapt with this model"
        )
    q, k = model.prior.mean.shape
    for name, tensor, shape in ("coefficients", coefficients, [q, k]), ("covariance", covariance, [q, k, k]):
        if list(tensor.shape) != shape or not tensor.isfinite().all():
            raise ValueError(f"{path} is damaged: {name} must be finite numbers of shape {shape}")
    return Fit(coefficients.to(model.net.weight), covariance.to(model.net.weight))
