"""hashlib's blake2b, without the milliseconds that loading OpenSSL adds to every start."""

try:
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b

__all__ = ["blake2b"]
