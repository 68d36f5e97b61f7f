"""A request's GET or POST that notes which keys a view looks for.

That tells whether a view takes an argument that no schema lists.
"""

import sys
from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field
from typing import Any

from django.http import QueryDict


@dataclass
class Reads:
    keys: set[str] = field(default_factory=set)
    lists: set[str] = field(default_factory=set)  # The keys of which every value was read.
    everything: bool = False

    def __contains__(self, key: str) -> bool:
        return self.everything or key in self.keys


class WatchedDict(QueryDict):
    """dict() and ** take each key's whole list from a QueryDict, by a shortcut that overriding
    __iter__() closes. They are then known by how they ask: within one instruction, they list all
    the keys, and only then get each. Everything else that asks for an item gets its last value.
    """

    _listed_at: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.reads = Reads()
        super().__init__(*args, **kwargs)

    @classmethod
    def of(cls, query: QueryDict, reads: Reads | None = None) -> "WatchedDict":
        watched = cls(mutable=True, encoding=query.encoding)
        for key, values in QueryDict.lists(query):
            watched.setlist(key, list(values))
        watched.reads = reads or Reads()
        return watched

    def __getitem__(self, key: str) -> Any:
        if self._listed_at and self._listed_at == _instruction():
            return self.getlist(key)
        self.reads.keys.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.reads.keys.add(key)
        return super().__contains__(key)

    def getlist(self, key: str, default: Any = None) -> Any:
        self.reads.keys.add(key)
        self.reads.lists.add(key)
        return super().getlist(key, default)

    def pop(self, key: Any, /, *args: Any) -> Any:
        self.getlist(key)
        return super().pop(key, *args)

    def __iter__(self) -> Any:
        self.reads.everything = True
        return super().__iter__()

    def keys(self) -> Any:
        self.reads.everything = True
        return _Keys(self)

    def lists(self) -> Any:
        self.reads.everything = True
        return super().lists()

    def __copy__(self) -> "WatchedDict":
        return self.of(self, self.reads)

    def __deepcopy__(self, memo: Any) -> "WatchedDict":
        return self.of(self, self.reads)


class _Keys(KeysView[str]):
    _mapping: WatchedDict

    def __iter__(self) -> Iterator[str]:
        self._mapping._listed_at = None
        yield from self._mapping
        self._mapping._listed_at = _instruction()

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._mapping)


def _instruction() -> tuple[int, int]:
    """That which has called the caller of this, also through a subclass's method."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getitem__" and frame.f_back:
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


def watch_query(request: Any) -> Reads:
    """From now on. Code that takes the query as text, as get_full_path() does, reads all of it."""
    reads = Reads()
    request.GET = WatchedDict.of(request.GET, reads)
    request.META = request.environ = _WatchedMeta(request.META, reads)
    return reads


class _WatchedMeta(dict[str, Any]):
    def __init__(self, meta: dict[str, Any], reads: Reads) -> None:
        super().__init__(meta)
        self._reads = reads

    def __getitem__(self, key: str) -> Any:
        self._reads.everything |= key == "QUERY_STRING"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> "_WatchedMeta":
        return _WatchedMeta(self, self._reads)
