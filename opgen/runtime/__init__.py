"""What generated modules import: binding, seeds, the kernel cache and the back ends.

These three names are a stored format: every generated package that was ever built imports them.
"""

from opgen.ir import numpy_math
from opgen.runtime.linking import link
from opgen.runtime.package import load_lazily

__all__ = ["link", "load_lazily", "numpy_math"]
