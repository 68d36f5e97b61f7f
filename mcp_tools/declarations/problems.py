"""What was wrong with some arguments, in words for the model."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mcp_tools.exceptions import InvalidArguments

MAX_SHOWN = 30
MAX_COLLECTED = 1_000  # A check stops here, as only the first few are shown.

Path = tuple[str | int, ...]

# Begins the steps that adapters.py adds to an error's location, which mean nothing to the caller.
UNSHOWN_STEP = "\0"
OTHER_MEMBER = "other_member"  # Its error for a member of a union that was not even tried.

FORMS = {
    "date": "YYYY-MM-DD",
    "datetime": "YYYY-MM-DDTHH:MM:SS, with or without a UTC offset",
    "time": "HH:MM:SS",
    "time_delta": "an ISO 8601 duration, such as PT1H30M",
}
_KINDS = {
    **dict.fromkeys(["date_type", "date_parsing", "date_from_datetime_parsing"], "date"),
    "date_from_datetime_inexact": "date",
    **dict.fromkeys(
        ["datetime_type", "datetime_parsing", "datetime_from_date_parsing"], "datetime"
    ),
    **dict.fromkeys(["time_type", "time_parsing"], "time"),
    **dict.fromkeys(["time_delta_type", "time_delta_parsing"], "time_delta"),
}


def dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "arguments"


def problems_of(error: ValidationError) -> list[str]:
    """Each field and what was wrong with it. The values are left out: they may be secret."""
    if (count := error.error_count()) > 10 * MAX_COLLECTED:  # Pydantic gives all of them or none.
        return [f"arguments: There are {count:,} problems. Send a small part, to see which."]
    errors = error.errors(include_url=False, include_input=False)
    return [_problem(each) for each in errors if each["type"] != OTHER_MEMBER]


def refuse(problems: list[str]) -> InvalidArguments:
    distinct = list(dict.fromkeys(problems))
    shown, hidden = distinct[:MAX_SHOWN], len(distinct) - MAX_SHOWN
    if hidden > 0:
        shown.append(f"…and {hidden if len(problems) < MAX_COLLECTED else 'many'} more.")
    return InvalidArguments(shown)


def _problem(details: ErrorDetails) -> str:
    path = tuple(step for step in details["loc"] if not str(step).startswith(UNSHOWN_STEP))
    advice = f". Use {FORMS[_KINDS[details['type']]]}." if details["type"] in _KINDS else ""
    return f"{dotted(path)}: {details['msg']}{advice}"
