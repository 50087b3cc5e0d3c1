"""Each peer's own best form of the built-in ops, by op name. A user's op never uses these.

An entry takes the peer's arrays and the attributes that it supports, by name, and returns a
`Form`, or None where the shapes don't suit it. In any other case the peer gets the op's formula.
"""
