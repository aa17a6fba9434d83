"""Triton kernels. Each module has the name of the one in `ops` that defines its result.

They add with atomics, so sums may differ in their last bits between runs. Loops with a run-time
bound are `while` loops, which Triton's interpreter also supports.
"""
