import io
from typing import NamedTuple

from django.core.management import CommandError, call_command


class Done(NamedTuple):
    code: int
    out: str
    error: str


def maintenance(*arguments):
    out, code, error = io.StringIO(), 0, ""
    try:
        call_command("maintenance", *arguments, stdout=out, stderr=io.StringIO())
    except CommandError as failure:
        code, error = failure.returncode, str(failure)
    except SystemExit as stop:
        code = stop.code
    return Done(code, out.getvalue(), error)
