"""Which keys of its query a view really reads.

Any code may read the query, a serializer or a mixin as well as the action, so only running the view
can show that it has no use for an argument.
"""

from dataclasses import dataclass, field
from typing import Any

from django.http import QueryDict


@dataclass
class Reads:
    keys: set[str] = field(default_factory=set)
    lists: set[str] = field(default_factory=set)  # The keys of which every value was read.
    everything: bool = False


class WatchedQuery(QueryDict):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.reads = Reads()
        super().__init__(*args, **kwargs)

    @classmethod
    def of(cls, query: QueryDict, reads: Reads) -> "WatchedQuery":
        watched = cls(mutable=True)
        for key, values in QueryDict.lists(query):
            watched.setlist(key, list(values))
        watched.reads = reads
        return watched

    def __getitem__(self, key: str) -> Any:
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
        return super().keys()

    def lists(self) -> Any:
        self.reads.everything = True
        return super().lists()

    def __copy__(self) -> "WatchedQuery":
        return self.of(self, self.reads)

    def __deepcopy__(self, memo: Any) -> "WatchedQuery":
        return self.of(self, self.reads)
