"""What generated modules import: binding, seeds, the kernel cache and the back ends."""
