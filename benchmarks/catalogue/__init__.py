"""The search listing, measured on NetBox. docs/search.md says how to run it."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path

_ACTIONS = {"change": "update|partial_update", "read": "list|retrieve"}


def report_hits(search: Callable[[str], list[str]]) -> None:
    """For each set of queries, print how often `search` gives the right tool."""
    sets = tomllib.loads(Path(__file__).with_name("queries.toml").read_text())
    for title, queries in sets.items():
        first = top_five = 0
        for query, label in queries.items():
            action, model = label.split()
            # A name may have its app's label before the model's.
            pattern = rf"({_ACTIONS.get(action, action)})_([a-z]+_)?{model}"
            names = search(query)[:5]
            hits = [re.fullmatch(pattern, name) is not None for name in names]
            first, top_five = first + any(hits[:1]), top_five + any(hits)
            if not any(hits):
                print(f"  missed {query!r}: {', '.join(names)}")
        print(f"{title}: of {len(queries)}, {top_five} in the top five and {first} first")
