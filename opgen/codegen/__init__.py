"""Graph to kernel plan to text, and the build that writes a generated package."""
