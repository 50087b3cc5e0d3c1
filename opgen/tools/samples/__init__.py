"""Valid arguments for an op, from its `samples` hints and by trying what its checks accept."""

from opgen.tools.samples.indices import Indices, Use
from opgen.tools.samples.probe import Shape, Shapes
from opgen.tools.samples.sampler import Sampler, example, rehearse, shape_of

__all__ = ["Indices", "Sampler", "Shape", "Shapes", "Use", "example", "rehearse", "shape_of"]
