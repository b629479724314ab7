"""Errors that the user can mend."""

from importlib.util import find_spec


class UserError(Exception):
    """One line that names the cause and the fix. It never quotes a note."""


class SentenceError(UserError):
    """A library failed on one sentence. A batch run rejects its note and goes on."""


def require(module: str, extra: str) -> None:
    """Stop with the install command if an optional part is missing."""
    if find_spec(module) is None:
        raise UserError(f'This needs {module}. In your clone of sdoh-ray, run: pip install ".[{extra}]"')


def first_line(error: BaseException) -> str:
    """A library's complaint, cut down to fit in a `UserError`."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
