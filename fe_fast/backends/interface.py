"""What a backend provides, and the route that `select_backend` returns."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..core.operands import Gradients
from ..core.problem import Integration, Problem, Regression, Sensitivity, ShootingLoss, VectorField


class Kernel(NamedTuple):
    name: str
    launcher: Any = None  # the backend's own compiled object
    per_round: bool = False  # whether `launcher` runs one stage or step, so that the rollout loops in Python


class Backend(ABC):
    name: ClassVar[str]

    @abstractmethod
    def get_status(self) -> str:
        """Whether the backend is available, or why not, for `fe-fast info`."""


class Route(NamedTuple):
    backend: Backend
    kernel: Kernel
    fallback_reason: str | None = None  # why `auto` took the torch backend


class CompiledBackend(Backend):
    """Its kernels bypass autograd, so each op has a backward pass of its own. No argument is empty."""

    @abstractmethod
    def get_unsupported_reason(self, like: Tensor, field: VectorField | None) -> str | None:
        """Why tensors like this one cannot run here, with this field or, given None, in least squares."""

    @abstractmethod
    def select_kernel(self, call: Integration | Regression, allows_torch: bool) -> Kernel | str:
        """The kernel for a call, or the reason why there is none. With `allows_torch`, a slower kernel is none."""

    @abstractmethod
    def get_missing_feature_reason(self, field: VectorField, problem: Problem) -> str | None:
        """Why no kernel of this backend computes this field with the problem's physics."""

    @abstractmethod
    def select_tangent_kernel(self, call: Sensitivity, allows_torch: bool) -> Kernel | str:
        """Like `select_kernel`, for `integrate_tangents`."""

    @abstractmethod
    def integrate_tangents(self, kernel: Kernel, call: Sensitivity) -> tuple[Tensor, Tensor]:
        """The result of `integrate` and its tangents, shaped as by `call.allocate_results`, for any of the 3 mixes.

        An adaptive tableau's tangents are those of its accepted steps. The torch backend runs the backward pass.
        """

    @abstractmethod
    def integrate(self, kernel: Kernel, call: Integration) -> tuple[Tensor, Tensor | None]:
        """The result and, if gradients are needed and it fits the budget, a tape for the backward pass."""

    @abstractmethod
    def integrate_backward(
        self, kernel: Kernel, call: Integration, states: Tensor | None, tape: Tensor | None, grad_output: Tensor
    ) -> Gradients:
        """`states` is the result of a rollout, and None for mix "none"."""

    @abstractmethod
    def least_squares(
        self,
        kernel: Kernel,
        regression: Regression,
        ridge: float,
        coefficients: Tensor,
        factors: Tensor | None,
        grams: Tensor | None,
    ) -> None:
        """Fills the outputs given. `factors` is float64 `[..., q, k + 1, k]`, in the backend's own format."""

    @abstractmethod
    def least_squares_backward(
        self,
        kernel: Kernel,
        regression: Regression,
        factors: Tensor,
        grad_output: Tensor,
        grad_features: Tensor | None,
        grad_targets: Tensor | None,
    ) -> None:
        """Fills the gradients given."""

    @abstractmethod
    def compute_loss(self, predictions: Tensor, loss: ShootingLoss) -> tuple[Tensor, Tensor]:
        """The loss of a result of `integrate`, and its gradient with respect to that result."""
