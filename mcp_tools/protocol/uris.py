"""URI templates (RFC 6570): {name}, at most one {+name}, and a closing {?a,b}.

Matching reads inwards from both ends and never backtracks, so it takes linear time.
"""

import re
from urllib.parse import parse_qsl, unquote

_EXPRESSION = re.compile(r"\{(\+?)(\w+)\}")
_QUERY = re.compile(r"\{\?(\w+(?:,\w+)*)\}$")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")


class URITemplate:
    def __init__(self, text: str) -> None:
        """Raises ValueError for a template that cannot be matched."""
        self.text = text
        query = _QUERY.search(text)
        self.query_names = query[1].split(",") if query else []
        parts = _EXPRESSION.split(_QUERY.sub("", text))
        self._literals, operators, self.path_names = parts[::3], parts[1::3], parts[2::3]
        self.names = [*self.path_names, *self.query_names]
        self.specificity = (sum(map(len, self._literals)), -len(self.names), -operators.count("+"))
        self._reserved = operators.index("+") if "+" in operators else None
        if not _SCHEME.match(text):
            raise ValueError("a URI starts with a scheme, as in 'shop://orders/{number}'.")
        if any("{" in literal or "}" in literal for literal in self._literals):
            raise ValueError("only {name}, {+name} and a closing {?a,b} are supported.")
        if operators.count("+") > 1 or not all(self._literals[1:-1]):
            raise ValueError("use at most one {+name}, and put some text between variables.")
        if len(set(self.names)) < len(self.names):
            raise ValueError("each variable may appear only once.")

    def match(self, uri: str) -> dict[str, str] | None:
        """The variables' values, or None if the URI is not an instance of this template."""
        path, _, query = uri.partition("?") if self.query_names else (uri, "", "")
        values = self._split(path)
        if values is None:
            return None
        for index, value in enumerate(values):
            if not value or (index != self._reserved and any(mark in value for mark in "/?#")):
                return None
        found = dict(zip(self.path_names, map(unquote, values), strict=True))
        # Handlers join these values to file paths, so the usual ways out of a folder are closed.
        if any(map(self._escapes, found.items())):
            return None
        for name, value in parse_qsl(query, keep_blank_values=True):
            if name not in self.query_names or name in found:
                return None
            found[name] = value
        return found

    def _escapes(self, variable: tuple[str, str]) -> bool:
        segments = re.split(r"[/\\]", variable[1])
        may_be_absolute = f"://{{+{variable[0]}}}" in self.text  # As in file://{+path}.
        return ".." in segments or (segments[0] == "" and not may_be_absolute)

    def _split(self, path: str) -> list[str] | None:
        if not self.path_names:
            return [] if path == self._literals[0] else None
        prefix, *separators, suffix = self._literals
        if not (path.startswith(prefix) and path[len(prefix) :].endswith(suffix)):
            return None
        rest = path[len(prefix) : len(path) - len(suffix)]
        widest = len(separators) if self._reserved is None else self._reserved
        left: list[str] = []
        right: list[str] = []
        # A missing separator leaves an empty value behind, which match() refuses.
        for separator in separators[:widest]:
            value, _, rest = rest.partition(separator)
            left.append(value)
        for separator in reversed(separators[widest:]):
            rest, _, value = rest.rpartition(separator)
            right.insert(0, value)
        return [*left, rest, *right]
