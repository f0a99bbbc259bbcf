"""Records that are plain documents: one text each, framed by BOS and EOS."""

from collections.abc import Callable

import numpy as np

from tokenmill.builder.encode.batch import RecordBatch, RecordError, note_unknown, unknown_counts
from tokenmill.builder.plan import Plan
from tokenmill.core.arrays import Documents, hashes_of
from tokenmill.core.fields import MISSING, column
from tokenmill.tokenizer.engines import Encoder, EngineMismatch
from tokenmill.tokenizer.engines.encoder import Encoded
from tokenmill.tokenizer.framing import frame

_EMPTY = ("empty", "")
_TYPES = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}


class TextKind:
    def __init__(self, plan: Plan, encoder: Callable[[], Encoder]) -> None:
        self._key, self._contents, self.encoder = plan.recipe.text_key, plan.contents, encoder
        self._val_groups = plan.val_groups
        self.required: tuple[str, ...] = (self._key,)
        self.fields: tuple[str, ...] | None = self.required

    def check(self) -> None:
        """No setting can spoil every text, so there is nothing to warn of."""

    def _verdict(self, value: object) -> tuple[str, str]:
        if value is MISSING:
            return "missing_field", f"It has no field {self._key!r}. Name the text's field with --text-key."
        if value is None or value == "":
            return _EMPTY
        if isinstance(value, list) and value and isinstance(value[0], dict):
            problem = f"Its {self._key!r} is a list of objects. For chats, give --kind chat and --map."
            return "not_text", problem
        found = _TYPES.get(type(value), type(value).__name__)
        return "not_text", f"Its {self._key!r} is {found}, not text. Name the text's field with --text-key."

    def extract(self, batch: RecordBatch) -> None:
        batch.rows = texts = column(batch.rows, self._key)
        verdicts = {i: self._verdict(t) for i, t in enumerate(texts) if type(t) is not str or not t}
        batch.reject(verdicts, suggest_kind=True)

    def content(self, row: str) -> bytes:
        return row.encode()

    def tokenize(self, batch: RecordBatch) -> Encoded:
        return self.encoder().encode(batch.rows)

    def encode(self, batch: RecordBatch) -> Documents:
        batch.abridge_blocks()
        if self._val_groups:
            batch.hold_out_by(hashes_of(map(self.content, batch.rows)) if batch.keys is None else batch.keys)
        try:
            ids, offsets, failed = self.tokenize(batch)
        except EngineMismatch as error:
            raise RecordError(error.index, str(error)) from None
        batch.rows = [None] * len(batch.rows)  # A long text is let go before framing copies its ids.
        # Some tokenizers make nothing of a text that is all white space.
        verdicts = dict.fromkeys(np.flatnonzero(offsets[1:] == offsets[:-1]).tolist(), _EMPTY)
        for row, why in failed.items():
            verdicts[row] = "untokenizable", f"The tokenizer fails on it: {why}"
        offsets = offsets[np.r_[True, batch.reject(verdicts)]]
        if (unknown_id := self.encoder().unknown_id) is not None:
            note_unknown(batch, unknown_counts(ids, offsets, unknown_id))
        return Documents(*frame(ids, offsets, self._contents.bos, self._contents.eos), batch.origins)
