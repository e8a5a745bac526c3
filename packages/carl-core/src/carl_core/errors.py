"""Errors that reach the user: a stable dotted code, the cause, and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class CarlError(Exception):
    """The work failed."""

    exit_code = 1

    def __init__(self, code: str, message: str, hint: str | None = None) -> None:
        super().__init__(code, message, hint)
        self.code = code
        self.message = message
        self.hint = hint
        self.context: dict[str, object] = {}
        """Keys that `--json` prints beside the error, such as the id of the run that failed."""

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        return {"code": self.code, "message": self.message, "hint": self.hint}


class InputError(CarlError):
    """Bad usage, config or input."""

    exit_code = 2


class Refused(CarlError):
    """A gate said no."""

    exit_code = 3


class Interrupted(CarlError):
    """The user asked the work to stop."""

    exit_code = 130

    def __init__(
        self, code: str = "carl.interrupted", message: str = "Interrupted.", hint: str | None = None
    ) -> None:
        super().__init__(code, message, hint)


def as_carl_error(error: BaseException) -> CarlError:
    """Any exception, in the shape that is shown and stored."""
    if isinstance(error, CarlError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted()
    if isinstance(error, OSError):
        return CarlError(
            "carl.io.failed", str(error), "Check the path, its permissions and the free disk space."
        )
    return CarlError(
        "carl.internal",
        f"{type(error).__name__}: {error}",
        "Run it again with --debug to see the traceback.",
    )


def too_new(what: object, version: object, known: int) -> CarlError:
    message = f"{what} has format {version}, and this CARL knows up to {known}."
    return CarlError("carl.format.too_new", message, "Upgrade CARL.")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a slip for."""
    matches = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None
