"""The commands beside `build`: check, bench, show and doctor."""
