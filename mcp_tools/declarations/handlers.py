"""What can stand behind a tool, a resource or a prompt."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from asgiref.sync import iscoroutinefunction
from pydantic import PydanticUserError

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.signatures import Bound, Signature, Target
from mcp_tools.exceptions import DeclarationError
from mcp_tools.protocol import JSON
from mcp_tools.schemas import introspection

__all__ = ["Bound", "Contract", "Function", "Handler", "Target", "blame"]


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

    def bind(self, arguments: JSON, context: Context) -> Bound: ...
    def tool_result(self, value: Any) -> JSON: ...


class Handler(Protocol):
    """A contract that is yet to be built, which can be costly."""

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


class Function:
    """A handler written in Python."""

    is_lazy = has_own_request = is_from_site = False

    def __init__(self, func: Callable[..., Any], input_schema: JSON | None = None) -> None:
        if not callable(func):
            raise DeclarationError(f"{func!r} is not a function. To choose a name, use name=...")
        self.func, self._input_schema = func, input_schema
        self.source = introspection.source_of(func)
        self.name: str = getattr(func, "__name__", self.source.__name__)
        self.location = f"{self.source.__module__}.{self.source.__qualname__}"
        self.is_async = iscoroutinefunction(func) or iscoroutinefunction(type(func).__call__)

    @functools.cached_property
    def contract(self) -> Signature:
        with blame(self.location):
            return Signature(self.func, self.source, self._input_schema)

    @property
    def summary(self) -> str:
        return self.contract.description

    def is_plainly_sound(self) -> bool:
        return False  # It was built at start-up, so there is nothing to spare.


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
            f"and take a Django instance by its id. ({error.message.splitlines()[0]})"
        ) from error
    except DeclarationError:
        raise
    except Exception as error:
        raise DeclarationError(f"{location}: reading it raised {error!r}.") from error
