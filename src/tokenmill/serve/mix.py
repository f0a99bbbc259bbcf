"""The mix as users meet it: its samples, and the ways to view, trace, summarise, save and load it."""

import os
from typing import Any, NamedTuple

from tokenmill.serve import summary as report
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.layouts import View
from tokenmill.serve.source import Source
from tokenmill.serve.steps import GivenRamp
from tokenmill.serve.summary import summary_html
from tokenmill.serve.validation import validation_of
from tokenmill.values import PathLike, parse_count


class Span(NamedTuple):
    """Tokens `start` to `stop` of one document, as they occur in a sample."""

    source: int  # Its number in the mix.
    document: int  # Its number in that source.
    file: str  # The input that the document came from.
    record: int  # The line or row in that file, from 1.
    start: int  # The first token, counted within the document.
    stop: int  # The token after the last.


class Mix(Schedule):
    """A whole training run as a list of samples: sources blended by weight, shuffled and cut to `seq_len` tokens.

    `len(mix)` counts the samples. `mix[i]` depends on i alone, and is a dict of `input_ids`, `targets` (shifted by
    one, and -100 where untrained) and `source`. A `Loader` serves the samples in batches.

    - `sources` is a path, a list of them (every sample once), or a dict from paths to shares of tokens. Any path
      may be a `Source` or an open `Dataset`.
    - `tokens` or `samples` is the length of the run, such as "10B". Without either, the run ends before any source
      would repeat.
    - `epochs` serves every source that gives none of its own exactly that many times. `max_epochs` refuses a run
      that would read a source more often than that.
    - `seed` chooses the order. `shuffle` is "full", "block" (nearby samples stay near, for slow storage) or False.
    - `boundaries` keeps the documents of a sample apart. It is on for chats and for `pack="fit"`.
    - `split` is the split of every source that names none.
    - `pack` says how rows are filled. Chats are packed whole unless it is false. Text is cut into windows, unless
      `pack="fit"` packs its documents whole too, and cuts only those longer than a row.
    - `overlong` is what happens to a chat that is longer than a row: "refuse", "drop" or "truncate".
    - `align` pads each whole document to a multiple of that many tokens, as context parallelism needs.
    - With `max_seq_len`, stages of any length that divides it go on with one epoch.
    - `global_batch` is a size or a ramp from steps to sizes. It is for a Loader that is given no `batch_size`, and
      for the steps that `tokenmill mix` shows.
    """

    seq_len: int  # The tokens in a sample of the first stage.
    seed: int  # The seed of the order.
    sources: list[Source]  # Every source, in order of first mention. A sample's `source` indexes it.
    pad_id: int  # What fills the rest of a row: the tokenizer's padding id, or else its EOS, or else 0.

    def _repr_html_(self) -> str:
        """The summary that a notebook shows. It reads no token."""
        return summary_html(self.summary())

    def view(self, layout: str, *, with_source: bool = False) -> View:
        """The samples as "hf", "padded" or "megatron" has them, for a trainer that brings its own DataLoader."""
        return View(self, layout, with_source=with_source)

    def validation(self, seq_len: int | None = None) -> "Mix":
        """A mix of every source's validation split, once, whatever the weights, epochs, budget and stages.

        It is packed as this mix is. Its `seq_len` is the first stage's, or that of a longer stage with chats.
        """
        return validation_of(self, seq_len)

    def to_hf(self) -> Any:
        """The run, in order, as a `datasets.IterableDataset` with a row for each chat, pair or window of text.

        Pairs have `prompt_ids`, `chosen_ids` and `rejected_ids`, and all else `input_ids` and `labels`.
        """
        from tokenmill.serve.hf import to_hf

        return to_hf(self)

    def trace(self, position: int) -> list[Span]:
        """The documents that a sample is made of, in order, each with its file and line."""
        source, sample = self.locate(position)
        samples = self.samples_of(source, self.seq_len_at(position))
        return [
            Span(source, e.document, *samples.dataset.origin(e.document), e.start, e.stop)
            for e in samples.extents(sample)
        ]

    def find(self, file: PathLike, record: int, limit: int = 1000) -> list[int]:
        """The first `limit` positions at which a record is served. `file` may be just the end of its path."""
        return report.find(self, os.fspath(file), parse_count(record, "record", least=0), limit)

    def summary(self, global_batch: GivenRamp | None = None) -> dict[str, Any]:
        """How much of each source the run will see, in all and in each mix stage, with its timeline and warnings.

        The timeline has steps if the mix or this call gives a `global_batch`.
        """
        return report.summary(self, global_batch)

    def save(self, path: PathLike) -> None:
        """Write the mix to a TOML file that `Mix.load` reads. Local paths are saved relative to it."""
        from tokenmill.serve.mix_file import save

        save(self, path)

    @classmethod
    def load(cls, path: PathLike, *, split: str | None = None) -> "Mix":
        """Read a mix file. With split="val", it gives the `validation()` of the run in the file."""
        from tokenmill.serve.mix_file import load

        return load(Mix, path, split)


def schedule_of(mix: Mix) -> Schedule:
    """What tokenmill's own parts work with."""
    return mix
