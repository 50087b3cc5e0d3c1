"""The exceptions that opgen raises beyond Python's own."""


class BackendUnavailable(RuntimeError):
    """A back end that was asked for by name cannot run here. The message says what to install."""

    __module__ = "opgen"


class SettingError(BackendUnavailable):
    """A setting asks for what cannot be had. Not even the default back end falls back from it."""


class CompileError(RuntimeError):
    """A compiler refused generated source. The message holds its output."""


class OverCapacity(ValueError):
    """A function is too large to compile or to differentiate."""


class TraceWarning(UserWarning):
    """A traced function's result may differ from that of the plain function."""

    __module__ = "opgen"
