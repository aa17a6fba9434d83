"""The costly operations. A torch reference defines each; `cpu` (Numba) and `gpu` (Triton) hold
kernels with the same results, and are imported on first use.
"""
