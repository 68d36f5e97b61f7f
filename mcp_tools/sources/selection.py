"""The `only` argument of a tool that is made from the site: which fields of its result to keep."""

from collections import defaultdict
from typing import Any, NamedTuple

from pydantic_core import from_json

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound, Contract
from mcp_tools.exceptions import InvalidArguments
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.schemas import branches, map_children
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.errors import MAX_NAMES, also_valid, nearest_names, refuse
from mcp_tools.schemas.results import data_result, unlimited, with_notice, within_limit
from mcp_tools.secrets.results import masked

ONLY, ROWS = "only", "results"
MAX_FIELDS = 200

_SCHEMA = {
    "type": "array",
    "items": {"type": "string"},
    "description": "Return just these fields of each row. Name a nested one with dots.",
}
_FOR_WRITES = {**_SCHEMA, "description": "Return just these fields of the result."}
_PAGING = {"count", "next", "previous"}


def selectable(contract: Contract, *, is_write: bool = False, rows: str = ROWS) -> Contract:
    """The contract with `only`, unless it has that argument already. `rows` is a page's key."""
    if ONLY in contract.input_schema.get("properties", {}):
        return contract
    return _Selecting(contract, is_write, rows)


class _Outcome(NamedTuple):
    value: Any
    paths: list[str]


class _Selecting:
    def __init__(self, contract: Contract, is_write: bool, rows: str) -> None:
        self._contract, self._is_write, schema = contract, is_write, contract.input_schema
        self.description, self.is_recursive = contract.description, contract.is_recursive
        self.hides_arguments, self._rows = contract.hides_arguments, rows
        own = {ONLY: _FOR_WRITES if is_write else _SCHEMA}
        self.input_schema = {**schema, "properties": schema.get("properties", {}) | own}
        self.output_schema = contract.output_schema and _optional(contract.output_schema)

    def bind(self, arguments: JSON, context: Context) -> Bound:
        paths = _paths_in(arguments[ONLY]) if ONLY in arguments else []
        others = {name: value for name, value in arguments.items() if name != ONLY}
        with also_valid(ONLY):
            bound = self._contract.bind(others, context)

        def run() -> _Outcome:
            with also_valid(ONLY), unlimited():
                return _Outcome(bound.run(), paths)

        shown = {**bound.arguments, ONLY: paths} if paths else bound.arguments
        return bound._replace(run=run, arguments=shown)

    def tool_result(self, value: _Outcome) -> JSON:
        with unlimited():
            result = self._contract.tool_result(value.value)
            try:
                if value.paths and not result.get("isError"):
                    result = self._selected(result, value.paths)
            except InvalidArguments as error:
                if not self._is_write:
                    raise
                # A refusal would invite a second try, and not all that a write does rolls back.
                notice = f"This was done, and is shown whole. {' '.join(error.problems)}"
                result = with_notice(result, notice, self.output_schema)
        for block in result["content"]:
            text = block.get("resource", block).get("text", "")
            within_limit(text, f"a filter, a limit or fewer fields in `{ONLY}`")
        return result

    def _selected(self, result: JSON, paths: list[str]) -> JSON:
        if "structuredContent" not in result:
            raise refuse([f"{ONLY}: This result has no fields to choose from. Leave it out."])
        # The text, as structured content has a list wrapped in an object.
        text, *others = masked(result)["content"]
        data = from_json(text["text"])
        selected = data_result(_select(data, paths, self.output_schema, self._rows))
        for block in others:
            if block["type"] == "text":
                selected = with_notice(selected, block["text"], self.output_schema)
            else:
                selected["content"].append(block)
        return result | selected


def _optional(schema: JSON) -> JSON:
    """With no field promised, as any may be left out."""
    node = map_children(schema, _optional)
    if "oneOf" in node:  # Members that lack their fields look alike.
        node["anyOf"] = node.pop("oneOf")
    dropped = ("required", "dependentRequired", "minProperties", "uniqueItems")
    return {key: value for key, value in node.items() if key not in dropped}


def _paths_in(value: Any) -> list[str]:
    value = Tidier({"properties": {ONLY: _SCHEMA}}).tidy({ONLY: value}).get(ONLY, [])
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise refuse([f"{ONLY}: Input should be a list of the names of fields."])
    if len(names) > MAX_FIELDS:
        raise refuse([f"{ONLY}: Name at most {MAX_FIELDS} fields."])
    return [name.strip() for name in names]


def _select(data: Any, paths: list[str], schema: JSON | None, key: str) -> Any:
    selector = _Selector(schema or {})
    if not _is_page(data, paths, key):
        return selector.select(data, paths, [selector.root])
    schemas = selector.fields([selector.root]).get(key, [])
    known = selector.names(_items(data[key]), schemas)
    # What surrounds the rows is kept anyway, and a path may well start from the top.
    in_rows = [
        path if path.partition(".")[0] in known else path.removeprefix(f"{key}.")
        for path in paths
        if path in known or path not in data
    ]
    rows = selector.select(data[key], in_rows, schemas)
    wants_whole_rows = key in paths and key not in known
    page = {**data, key: data[key] if wants_whole_rows else rows}
    for link in ("next", "previous"):
        if isinstance(page.get(link), dict):  # The arguments that fetch that page.
            page[link] = {**page[link], ONLY: paths}
    return page


def _is_page(data: Any, paths: list[str], key: str) -> bool:
    """One object may have a field called "results" too."""
    if not (isinstance(data, dict) and isinstance(data.get(key), list)):
        return False
    return bool(_PAGING & data.keys()) or all(p.partition(".")[0] not in data for p in paths)


class _Selector:
    """A field is known if any row has it, or the output schema does."""

    def __init__(self, root: JSON) -> None:
        self.root = root
        self._problems: list[str] = []

    def select(self, data: Any, paths: list[str], schemas: list[Any]) -> Any:
        wanted = self._wanted(_items(data), paths, schemas, "")
        if self._problems:
            raise refuse(self._problems)
        return _kept(data, wanted)

    def fields(self, schemas: list[Any]) -> dict[str, list[Any]]:
        """The schemas of each field of these objects, or of the objects in these arrays."""
        found = defaultdict(list)
        for option in (each for schema in schemas for each in branches(schema, self.root)):
            for holder in (option, *branches(option.get("items"), self.root)):
                for name, field in holder.get("properties", {}).items():
                    found[name].append(field)
        return found

    def names(self, values: list[Any], schemas: list[Any]) -> dict[str, None]:
        seen = (name for value in values if isinstance(value, dict) for name in value)
        return dict.fromkeys([*seen, *self.fields(schemas)])

    def _wanted(self, values: list[Any], paths: list[str], schemas: list[Any], above: str) -> JSON:
        """Each field to keep: what to keep of it, or None for all of it."""
        names = self.names(values, schemas)
        if not (values or names):  # No rows, or only nulls, so nothing shows a name to be wrong.
            return {}
        wanted: JSON = {path: None for path in paths if path in names}
        below = defaultdict(list)
        for path in paths:
            if path in names:
                continue
            name, _, rest = path.partition(".")
            if name in names:
                below[name].append(rest)
            else:
                self._problems.append(_unknown(above, name, list(names)))
        for name, rests in below.items():
            inner = _items([value.get(name) for value in values if isinstance(value, dict)])
            part = self._wanted(inner, rests, self.fields(schemas)[name], f"{above}{name}.")
            wanted.setdefault(name, part)
        return wanted


def _items(value: Any) -> list[Any]:
    """What a value holds, with lists opened and nulls left out."""
    if isinstance(value, list):
        return [item for each in value for item in _items(each)]
    return [] if value is None else [value]


def _kept(value: Any, wanted: JSON | None) -> Any:
    if wanted is None or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_kept(item, wanted) for item in value]
    return {name: _kept(item, wanted[name]) for name, item in value.items() if name in wanted}


def _unknown(above: str, name: str, names: list[str]) -> str:
    problem = f"{ONLY}: There is no field {quoted(above + name)}."
    if not names:
        return f"{problem} {above.removesuffix('.') or 'The result'} has no fields."
    if len(names) > MAX_NAMES and (nearest := nearest_names(name, names)):
        return f"{problem} {nearest}"
    more = f", and {len(names) - MAX_FIELDS:,} more" if len(names) > MAX_FIELDS else ""
    return f"{problem} Valid ones: {', '.join(names[:MAX_FIELDS])}{more}."
