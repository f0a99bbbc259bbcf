"""A cache whose entries go when their owner does, so that it keeps no dropped dataset's files open."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def owned_cache(size: int | Callable[[], int], function: Callable[..., T]) -> Callable[..., T]:
    """As `lru_cache`, but the first argument owns the result. The result must not refer to its owner.

    A size that may change is given as a function.
    """
    entries: OrderedDict[object, tuple[T, object]] = OrderedDict()

    def cached(owner: object, *arguments: Any) -> T:
        key = (id(owner), arguments) if arguments else id(owner)
        try:
            entries.move_to_end(key)
            return entries[key][0]
        except KeyError:
            pass
        value = function(owner, *arguments)
        entries[key] = value, weakref.ref(owner, lambda _: entries.pop(key, None))
        for _ in range(len(entries) - (size() if callable(size) else size)):
            entries.popitem(last=False)
        return value

    return cached
