"""Arrays of given values in unusual memory layouts."""

import numpy as np


def relaid(array, rng):
    """The same values, with the axes permuted, reversed and spaced out in memory at random."""
    order = rng.permutation(array.ndim)
    steps = [int(rng.choice([1, 1, 1, -1, 2])) for _ in order]
    pads = [int(rng.choice([0, 0, 3])) for _ in order]
    sizes = [array.shape[axis] * abs(step) for axis, step in zip(order, steps)]
    room = np.zeros([size + pad for size, pad in zip(sizes, pads)], array.dtype)
    room = room[(..., *(slice(pad, None) for pad in pads))]
    view = room[(..., *(slice(None, None, step) for step in steps))].transpose(np.argsort(order))
    view[...] = array
    return view
