"""The expression graph: its primitives, and the rules that simplify, differentiate and batch it."""
