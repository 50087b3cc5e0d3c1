"""The executor, in C, with its adapter for CPython and the code that compiles and loads them."""
