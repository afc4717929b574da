"""The errors that users are meant to read. Any other exception is a bug in accelc."""


class AccelcError(Exception):
    """What is wrong, and in `hint` what to do about it."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class CheckError(AccelcError):
    """Results differ from the source model's."""


class EngineError(AccelcError):
    """An engine could not build or run a graph."""


class InputError(AccelcError):
    """A file, array or option cannot be used."""

    exit_status = 2


class UnavailableError(AccelcError):
    """A needed device or package is missing."""

    exit_status = 3


class AccelcWarning(UserWarning):
    """The work goes on, but not quite as asked."""
