"""From a graph and the types of its arguments to a plan: loops, layout, kernels and launches."""
