"""A table from each node to the row with its state, for one instance at a time."""

import numpy as np

from neuralkg_sf.ops.cpu.jit import Array, subroutine


@subroutine
def switch_instance(
    table: Array, base: Array, offsets: Array, nodes: Array, previous: int, instance: int
) -> None:
    """Make table[0] map nodes to the rows that `instance` reads: its own, or else its base's.

    Args:
        table: [2, N]. table[1] keeps the base instance's rows.
        base: `QueryLayout.base`.
        offsets: `NodeIndex.offsets`.
        nodes: `NodeIndex.node`.
        previous: The `instance` of the previous call with this `table`, or -1.
        instance: The instance to switch to.
    """
    rows, base_rows = table[0], table[1]
    if previous < 0 or base[previous] != base[instance]:
        for row in range(
            np.uint64(offsets[base[instance]]), np.uint64(offsets[base[instance] + 1])
        ):
            rows[np.uint64(nodes[row])] = base_rows[np.uint64(nodes[row])] = row
    elif previous != base[previous]:
        for row in range(np.uint64(offsets[previous]), np.uint64(offsets[previous + 1])):
            rows[np.uint64(nodes[row])] = base_rows[np.uint64(nodes[row])]
    if instance != base[instance]:
        for row in range(np.uint64(offsets[instance]), np.uint64(offsets[instance + 1])):
            rows[np.uint64(nodes[row])] = row
