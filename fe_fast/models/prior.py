"""The Gaussian prior on a system's coefficients."""

import torch
from torch import Tensor, nn

# The variance of a coefficient between systems, as training typically leaves it.
TYPICAL_VARIANCE = 0.025


class Prior(nn.Module):
    """Each row of the coefficients is `mean + root @ offsets`, with standard normal offsets.

    Estimators work on the offsets of all rows as one vector of q k entries.
    """

    mean: Tensor  # [q, k]
    root: Tensor  # [q, k, k]

    def __init__(self, q: int, k: int, initial_mean: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((q, k), initial_mean))
        self.register_buffer("root", torch.empty(q, k, k))
        self.root.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)

    def fit_samples(self, coefficients: Tensor, relative_error: float, added_covariance: Tensor | None = None) -> None:
        """From the training systems' coefficients `[S, q, k]`.

        A new system may differ in directions that none of them used. That is more likely the fewer they are, and the
        more of their motion the model leaves unexplained, which is `relative_error`.
        """
        samples = coefficients.cpu().double().transpose(0, 1)
        system_count = len(coefficients)
        mean = samples.mean(1, keepdim=True)
        covariance = (samples - mean).mT @ (samples - mean) / system_count
        if added_covariance is not None:
            covariance += added_covariance.to(covariance)
        floor = 4 * min(relative_error, 1) ** 2 / system_count + system_count**-4 + 5e-5
        covariance.diagonal(dim1=-2, dim2=-1).add_(TYPICAL_VARIANCE * floor)
        self.mean, self.root = mean[:, 0].to(self.mean), torch.linalg.cholesky(covariance).to(self.root)

    def get_directions(self) -> Tensor:
        """The coefficients' change for each offset, `[q, k, q k]`."""
        return self.root if len(self.root) == 1 else torch.block_diag(*self.root).unflatten(0, self.mean.shape)

    def apply_offsets(self, mean: Tensor, offsets: Tensor) -> Tensor:
        """`offsets` is `[..., q k]`."""
        return mean + (self.root * offsets.unflatten(-1, (len(self.root), 1, -1))).sum(-1).to(mean.dtype)

    def compute_covariance(self, precision_root: Tensor) -> Tensor:
        """Of each row of the coefficients, `[..., q, k, k]`, from the Cholesky factor of the offsets' precision."""
        directions = self.get_directions().flatten(0, 1).to(precision_root)
        root = torch.linalg.solve_triangular(precision_root, directions.mT, upper=False)
        root = root.unflatten(-1, self.mean.shape).transpose(-3, -2)
        return (root.mT @ root).to(self.root.dtype)
