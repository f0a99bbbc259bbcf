"""datatrove's filters, which judge a Document and may rewrite its text, as functions of a record."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tokenmill.config.options import Recipe
from tokenmill.core.dotted import MISSING, as_object, lookup
from tokenmill.errors import UsageError


def _replace(record: dict[str, Any], dotted: str, text: str) -> None:
    """Change the field that `lookup` finds."""
    cut = len(dotted)
    while dotted not in record:
        cut = dotted.rindex(".", 0, cut)
        if lookup(record.get(dotted[:cut], MISSING), dotted[cut + 1 :]) is not MISSING:
            record[dotted[:cut]] = as_object(record[dotted[:cut]])
            return _replace(record[dotted[:cut]], dotted[cut + 1 :], text)
    record[dotted] = text


def for_records(step: Any, name: str, recipe: Recipe) -> Callable[[dict[str, Any]], object]:
    if recipe.kind != "text":
        raise UsageError(f"--filter {name} judges one text, so it cannot be used with --kind {recipe.kind}.")
    if getattr(step, "exclusion_writer", None):
        raise UsageError(f"--filter {name} has an exclusion_writer, which would get nothing. Leave it out.")
    make_document, key = import_module("datatrove.data").Document, recipe.text_key

    def judge(record: dict[str, Any]) -> object:
        text = lookup(record, key)
        if not isinstance(text, str) or not text:
            return True  # The next step drops it, and says what is wrong with it.
        # As in datatrove's readers, the other fields join those under "metadata".
        others = {field: value for field, value in record.items() if field not in (key, "id", "metadata")}
        nested = record.get("metadata")
        metadata = nested | others if isinstance(nested, dict) else others
        document = make_document(text=text, id=str(record.get("id", "")), metadata=metadata)
        (verdict,) = step.filter_batch([document])
        if document.text != text:
            _replace(record, key, document.text)
        return verdict

    return judge
