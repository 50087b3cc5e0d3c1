"""The operators of PyTorch that become nodes directly.

A row is here because PyTorch has no decomposition for it, or because the decomposition would fix
the sizes, give another gradient than PyTorch's at a kink, or slow the tracing of a common operator.
A row takes the operator's arguments by their names in its schema. Unless it makes a view, it need
not check them, since PyTorch has run the call on small tensors.
"""

from opgen.transforms.pytorch import indexing, movement, pointwise, reductions, scans

# Each element of their results is one of an operand's, or is made from few by exact steps.
MOVES = movement.COPIES | indexing.ROWS
ROWS = pointwise.ROWS | reductions.ROWS | scans.ROWS | MOVES | movement.VIEWS
