"""Text only: the printers, the templates and the build."""
