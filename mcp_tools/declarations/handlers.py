"""What stands behind a tool, a resource or a prompt. Every source of tools implements these."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from pydantic import PydanticUserError

from mcp_tools.declarations.context import Context
from mcp_tools.exceptions import DeclarationError
from mcp_tools.protocol import JSON


class Target(NamedTuple):
    """Rows that a call is aimed at."""

    model: Any
    keys: Collection[Any]
    fields: Collection[str] | None = None  # The ones that it sets. None if it may touch any.
    deletes: bool = False  # Then it also concerns the rows that depend on them.


class Bound(NamedTuple):
    """A handler with its arguments validated, and ready to run."""

    run: Callable[[], Any]
    arguments: Mapping[str, Any]  # As the handler gets them, for call middleware to read.
    targets: Callable[[], Iterable[Target]] = tuple  # Asked only for an approval, or for `expect`.
    shown: Callable[[], JSON] = dict  # The row that it changes, as a result would show it now.
    # What a person who confirms or approves it is shown, if its arguments would tell them nothing.
    for_review: Callable[[], JSON] | None = None


class Contract(Protocol):
    """What the server needs from whatever stands behind a tool."""

    @property
    def description(self) -> str: ...
    @property
    def input_schema(self) -> JSON: ...
    @property
    def output_schema(self) -> JSON | None: ...
    @property
    def is_recursive(self) -> bool: ...
    @property
    def hides_arguments(self) -> bool:
        """Whether it takes arguments that could not be found out, and so are not published."""

    def bind(self, arguments: JSON, context: Context) -> Bound:
        """Validate the arguments, which nothing else does. Raises InvalidArguments."""

    def tool_result(self, value: Any) -> JSON:
        """A CallToolResult, from what Bound.run() returned."""


class Handler(Protocol):
    """A contract that is yet to be built, which can be costly.

    One that is made from the site may also have:

    - `table`, which makes its list a table for query_data;
    - `model`, whose rows it is about, and `rows_reached()`, which finds those that a caller sees;
    - `is_plain_write`, true if putting its rows back takes all of it back;
    - `takes_files`, where its input schema would not tell, or is costly to build;
    - `form_arguments`, if its undeclared arguments, and these, go to forms that a call finds;
    - `check()`, which gives system check messages.
    """

    @property
    def location(self) -> str: ...
    @property
    def is_async(self) -> bool: ...
    @property
    def is_lazy(self) -> bool:
        """Whether the contract waits for its first use, instead of being built at start-up."""

    @property
    def has_own_request(self) -> bool:
        """Whether it passes through the site's middleware by itself, with its view's real URL."""

    @property
    def is_from_site(self) -> bool:
        """Whether it is made from a view, a page or a model, and not written for agents."""

    @property
    def summary(self) -> str:
        """What it does, for search. A lazy handler says so without building its contract."""

    @property
    def contract(self) -> Contract: ...
    def is_plainly_sound(self) -> bool:
        """Whether the system checks can spare themselves building the contract."""


@contextmanager
def blame(location: str) -> Iterator[None]:
    """Report a mistake in a declaration with the place where it was made."""
    try:
        yield
    except ValueError as error:
        raise DeclarationError(f"{location}: {error}") from error
    except PydanticUserError as error:
        raise DeclarationError(
            f"{location}: an annotation has no JSON form. Use plain types and pydantic models, "
            f"and take a Django instance as a parameter of its own. "
            f"({error.message.splitlines()[0]})"
        ) from error
    except DeclarationError:
        raise
    except Exception as error:
        raise DeclarationError(f"{location}: reading it raised {error!r}.") from error
