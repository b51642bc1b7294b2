"""Fused drop-in replacements for existing PyTorch code."""

from .notebook import compute_coefficients_ls, predict_with_encoder

__all__ = ["compute_coefficients_ls", "predict_with_encoder"]
