"""What was wrong with some arguments, in words for the model."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol.errors import quoted

MAX_SHOWN = 30
MAX_NAMES = 20  # With more valid names than this, only the nearest are given.
MAX_COLLECTED = 1_000  # A check stops here, as only the first few are shown.

Path = tuple[str | int, ...]

# Begins each step that our validators add to an error's location, and that the caller is not shown.
UNSHOWN_STEP = "\0"
OTHER_MEMBER = "other_member"  # The error for a member of a union that was not even tried.

FORMS = {
    "date": "YYYY-MM-DD",
    "datetime": "YYYY-MM-DDTHH:MM:SS, with or without a UTC offset",
    "time": "HH:MM:SS",
    "time_delta": "an ISO 8601 duration, such as PT1H30M, P3D or P2W",
}
# Pydantic's types of error, and the form to suggest for each.
_KINDS = {
    "date_type": "date",
    "date_parsing": "date",
    "date_from_datetime_parsing": "date",
    "date_from_datetime_inexact": "date",
    "datetime_type": "datetime",
    "datetime_parsing": "datetime",
    "datetime_from_date_parsing": "datetime",
    "time_type": "time",
    "time_parsing": "time",
    "time_delta_type": "time_delta",
    "time_delta_parsing": "time_delta",
}


def dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "arguments"


def problems_of(error: ValidationError) -> list[str]:
    """Each field and what was wrong with it. The values are left out: they may be secret."""
    if (count := error.error_count()) > 10 * MAX_COLLECTED:  # Pydantic gives all of them or none.
        return [f"arguments: There are {count:,} problems. Send a small part, to see which."]
    errors = error.errors(include_url=False, include_input=False)
    return [_problem(each) for each in errors if each["type"] != OTHER_MEMBER]


class _Unknown(str):
    """The problem of a tool's own argument, and not of a key inside one."""

    path: Path
    names: Collection[str]


def unknown_argument(path: Path, names: Collection[str], earlier: int = 0) -> str:
    """`earlier` counts the problems before it. No names are sought for one that is not shown."""
    if len(path) > 1:
        return _not_among(path, names, earlier)
    problem = _Unknown(_not_among(path, names, earlier))
    problem.path, problem.names = path, names
    return problem


@contextmanager
def also_valid(name: str) -> Iterator[None]:
    """For a contract that takes an argument itself, and leaves the rest to one that it wraps."""
    try:
        yield
    except InvalidArguments as error:
        if not any(isinstance(each, _Unknown) for each in error.problems):
            raise
        problems = [
            unknown_argument(each.path, [*each.names, name]) if isinstance(each, _Unknown) else each
            for each in error.problems
        ]
        raise InvalidArguments(problems) from None


def _not_among(path: Path, names: Collection[str], earlier: int) -> str:
    problem = f"{quoted(dotted(path))}: Unknown argument."
    if not names:
        return f"{problem} There are none."
    if len(names) <= MAX_NAMES:
        return f"{problem} Valid ones: {', '.join(names)}."
    if earlier < MAX_SHOWN and (nearest := nearest_names(str(path[-1]), names)):
        return f"{problem} {nearest}"
    return f"{problem} See the tool's schema for the {len(names):,} valid ones."


def nearest_names(wrong: str, names: Collection[str]) -> str:
    """A sentence with the valid names that are most like a wrong one, if any are."""
    if nearest := get_close_matches(wrong[:100].lower(), names, n=5, cutoff=0.5):
        return f"The nearest of the {len(names):,} valid ones: {', '.join(nearest)}."
    return ""


def refuse(problems: list[str]) -> InvalidArguments:
    distinct = list(dict.fromkeys(problems))
    shown, hidden = distinct[:MAX_SHOWN], len(distinct) - MAX_SHOWN
    if hidden > 0:
        shown.append(f"…and {hidden if len(problems) < MAX_COLLECTED else 'many'} more.")
    return InvalidArguments(shown)


def _problem(details: ErrorDetails) -> str:
    path = tuple(step for step in details["loc"] if not str(step).startswith(UNSHOWN_STEP))
    advice = f". Use {FORMS[_KINDS[details['type']]]}." if details["type"] in _KINDS else ""
    message = details["msg"].removeprefix("Value error, ")  # Pydantic adds that.
    return f"{dotted(path)}: {message}{advice}"


class Misfit(Exception):
    """The value would be made into another one."""
