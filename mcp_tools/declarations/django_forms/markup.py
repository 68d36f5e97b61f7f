"""Labels, help and cells that were written for a browser, as plain text."""

import re
from html.parser import HTMLParser
from typing import Any

_BREAKS = {"br", "div", "h1", "h2", "h3", "h4", "hr", "li", "p", "tr"}
_UNSEEN = {"script", "style"}


def text_of(value: Any) -> str:
    """Only what is marked safe is markup. A page would show the rest as it is."""
    text = str(value)
    if hasattr(value, "__html__"):
        return without_markup(value.__html__())
    return without_markup(text) if hasattr(text, "__html__") else text


def without_markup(html: Any) -> str:
    reader = _Reader()
    reader.feed(str(html))
    reader.close()
    lines = (" ".join(line.split()) for line in "".join(reader.parts).split("\n"))
    return "\n".join(filter(None, lines)) or " ".join(reader.captions)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.captions: list[str] = []  # All that an icon says.
        self._is_seen = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._separate(tag)
        self._is_seen = tag not in _UNSEEN
        if caption := dict(attrs).get("alt") or dict(attrs).get("title"):
            self.captions.append(caption)

    def handle_endtag(self, tag: str) -> None:
        self._separate(tag)
        self._is_seen = True

    def handle_data(self, data: str) -> None:
        if self._is_seen:
            self.parts.append(re.sub(r"\s+", " ", data))

    def _separate(self, tag: str) -> None:
        if tag in _BREAKS:
            self.parts.append("\n")
        elif tag in ("td", "th"):
            self.parts.append(" ")
