"""Masking the result of a tool that is made from a view, a page or a model."""

from typing import Self

from mcp_tools.protocol import JSON


class ResultMask:
    """A context manager around a call's validation and handler. It may be entered again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def result(self, result: JSON, output_schema: JSON | None) -> JSON:
        return result

    def text(self, message: str) -> str:
        return message
