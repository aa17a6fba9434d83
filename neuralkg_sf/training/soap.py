"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient covariances."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MEAN_DECAY, _SQUARE_DECAY = 0.95, 0.99
_STEPS_PER_BASIS = 10
_MAX_BASIS_SIZE, _MAX_ELEMENTS = 256, 2**20


class Soap(torch.optim.Adam):
    """Updates a matrix W with the gradient G by Q_L · adam(Q_Lᵀ G Q_R) · Q_Rᵀ.

    Q_L and Q_R estimate the eigenvectors of the running means of G Gᵀ and Gᵀ G. A side longer than
    256 is not rotated. A tensor counts as the matrix whose columns are its last dimension. Vectors,
    and tables of more than 2²⁰ elements, are updated by plain Adam.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {}
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and _is_small_matrix(parameter):
                    self._update_matrix(parameter, parameter.grad, group)
                    gradients[parameter], parameter.grad = parameter.grad, None  # Adam skips it.
        super().step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    @torch.no_grad()
    def _update_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        gradient = gradient.add(weight, alpha=group["weight_decay"]).flatten(0, -2)
        sides = {
            dim: matrix
            for dim, matrix in enumerate((gradient, gradient.T))
            if len(matrix) <= _MAX_BASIS_SIZE
        }
        if not (state := self.state[weight]):
            state["step"] = torch.zeros(())
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(gradient) for _ in range(2))
            for dim, matrix in sides.items():
                state[f"covariance{dim}"] = matrix.new_zeros(len(matrix), len(matrix))
                state[f"basis{dim}"] = torch.eye(len(matrix)).to(matrix)
        step = int(state["step"].add_(1))
        bases = {dim: state[f"basis{dim}"] for dim in sides}
        state["exp_avg"].lerp_(gradient, 1 - _MEAN_DECAY)
        state["exp_avg_sq"].lerp_(_rotate(gradient, bases).square(), 1 - _SQUARE_DECAY)
        scale = (state["exp_avg_sq"] / (1 - _SQUARE_DECAY**step)).sqrt() + group["eps"]
        update = _rotate(state["exp_avg"], bases) / scale
        update = _rotate(update, {dim: basis.T for dim, basis in bases.items()})
        weight.sub_(update.reshape_as(weight), alpha=group["lr"] / (1 - _MEAN_DECAY**step))
        for dim, matrix in sides.items():
            state[f"covariance{dim}"].lerp_(matrix @ matrix.T, 1 - _SQUARE_DECAY)
            if step % _STEPS_PER_BASIS == 1:
                _update_basis(state, dim)


def _is_small_matrix(parameter: Tensor) -> bool:
    return parameter.squeeze().dim() > 1 and parameter.numel() <= _MAX_ELEMENTS


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Return Q_Lᵀ · `matrix` · Q_R, for those of the `bases` {0: Q_L, 1: Q_R} that are given."""
    matrix = bases[0].T @ matrix if 0 in bases else matrix
    return matrix @ bases[1] if 1 in bases else matrix


def _update_basis(state: dict[str, Tensor], dim: int) -> None:
    """Make one step of orthogonal iteration, and move the second moments to the new basis.

    The moments are moved as if the gradient's coordinates were uncorrelated.
    """
    basis = state[f"basis{dim}"]
    product = state[f"covariance{dim}"] @ basis
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    new_basis = torch.linalg.qr(product[:, order]).Q.contiguous()
    state["exp_avg_sq"] = _rotate(state["exp_avg_sq"], {dim: (basis.T @ new_basis).square()})
    state[f"basis{dim}"] = new_basis
