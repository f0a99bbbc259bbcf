"""What a user is told of a column whose values are of several kinds."""

import logging
from collections.abc import Iterable, Iterator

from tokenmill.shards.reader import ShardReader

log = logging.getLogger(__name__)


def stored_kinds(shards: Iterable[ShardReader]) -> Iterator[tuple[str, str]]:
    from tokenmill.core.tables import kinds_in

    for shard in shards:
        for field in shard.column_schema():
            yield from kinds_in(field.name, field.type)


def _clashing(kinds: set[str]) -> list[str]:
    """Numbers are all of one kind, unless a column needs both fractions and more digits than a float has."""
    from tokenmill.core.tables import FRACTIONS, LONG_NUMBERS

    apart = {FRACTIONS, LONG_NUMBERS}
    if apart <= kinds:
        return sorted(kinds - {"numbers"})
    return sorted({"numbers" if kind in apart else kind for kind in kinds})


def warn_of_kinds(kinds: Iterable[tuple[str, str]], expected: Iterable[str] = ()) -> None:
    """`kinds` pairs columns with what they were seen to hold. Each `expected` one should hold something."""
    found: dict[str, set[str]] = {}
    for name, kind in sorted(set(kinds)):
        found.setdefault(name, set()).add(kind)
    for name, seen in found.items():
        if len(own := _clashing(seen)) > 1:
            log.warning("The column %r has both %s, so all its values are text.", name, " and ".join(own))
    for name in expected:
        if name not in found:
            log.warning("The column %r is null for every document. Check its field's name in --keep.", name)
