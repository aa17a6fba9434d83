"""A two-layer MLP with one output, on selected rows."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def pair_mlp(
    states: Tensor, rows: Tensor, hidden: Tensor, biases: Tensor, bias_index: Tensor, output: Tensor
) -> Tensor:
    """Return relu(states[rows] @ hidden + biases[bias_index]) · output; 0 for a negative index.

    The kernels compute no gradient, and run only where none is needed.

    Shapes: states [m, d], rows, bias_index and the result [n], hidden [d, h], biases [K, h],
    output [h].
    """
    backend = "torch" if torch.is_grad_enabled() else select_backend(states, biases)
    if backend == "numba":
        from neuralkg_sf.ops.cpu import pair_mlp as cpu

        return cpu.pair_mlp(states, rows, hidden, biases, bias_index, output)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import pair_mlp as gpu

        return gpu.pair_mlp(states, rows, hidden, biases, bias_index, output)
    summed = biases.index_select(0, bias_index.clamp(min=0))
    summed.addmm_(states.index_select(0, rows), hidden)
    return (summed.relu_() @ output) * (bias_index >= 0)
