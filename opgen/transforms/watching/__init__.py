"""Finds what a traced function reads besides its arguments, and tests that it is unchanged."""
