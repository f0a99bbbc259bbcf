"""`NAME=hf:MODEL`: a transformers model for sequence classification, from a folder or the Hub.

Only safetensors and the library's own classes are loaded. The model's files are checked without importing
PyTorch, which must not start before the workers are forked.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from tokenmill.core.arrays import Array
from tokenmill.core.tables import flags
from tokenmill.curate.corpus import Block
from tokenmill.curate.scorers.base import COUNT
from tokenmill.curate.scorers.classifier import Classifier, content_hash, explain_hub_errors, require
from tokenmill.dataset.decoding import strings_of
from tokenmill.errors import TokenmillError, UsageError, is_library_failure
from tokenmill.values import plural

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.codes"]
_CPU_BATCH, _GPU_BATCH = 1 << 10, 1 << 15  # In tokens, with padding.
_USUAL_LIMIT = 512  # In tokens, for a model that states none.
_NO_LIMIT = 10**9  # A tokenizer without a limit gives a still larger number.
_MOST_CHARACTERS = 1_000_000


class _ModelConfig(Struct):
    architectures: list[str] | None = None
    id2label: dict[int, str] = msgspec.field(default_factory=lambda: {0: "LABEL_0", 1: "LABEL_1"})
    problem_type: str | None = None
    auto_map: dict[str, Any] = {}
    transformers_weights: str = "model.safetensors"


class _WeightIndex(Struct):
    weight_map: dict[str, str]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Each worker has one core, and the count of threads would change how sums are rounded."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    logging: Any = import_module("transformers.utils.logging")  # It has no type annotations.
    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


class _LoadedModel:
    def __init__(self, folder: Path, source: str) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            with _no_progress_bars():
                self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="right", **safely)
                model, loading = AutoModelForSequenceClassification.from_pretrained(
                    folder, use_safetensors=True, output_loading_info=True, **safely
                )
        except BaseException as error:
            if not is_library_failure(error):
                raise
            raise TokenmillError(f"transformers cannot load {source}: {error}") from error
        # The library would fill either gap with something that runs and means nothing.
        if missing := sorted(loading["missing_keys"]):
            raise TokenmillError(f"{source} lacks the weights {missing[0]}. Give a trained classifier.")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise TokenmillError(
                f"{source} lacks its tokenizer's files. Save the tokenizer beside the model."
            )
        self.model = model.float().eval().to("cuda" if torch.cuda.is_available() else "cpu")

    @cached_property
    def limit(self) -> int:
        """The most tokens that the model reads."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or _NO_LIMIT
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # RoBERTa's positions start after that of its padding.
        limits = [each for each in (positions, self.tokenizer.model_max_length) if 0 < each < _NO_LIMIT]
        return int(min(limits, default=_USUAL_LIMIT))

    def encode(self, text: str) -> tuple[Any, bool]:
        """The model's inputs, and whether they leave out some of the text.

        Only enough of a long text is tokenized to pass the limit twice, so the tokens that are kept are exact.
        """
        size = 16 * self.limit
        while True:
            part = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
            count = len(self.tokenizer(part, truncation=True, max_length=2 * self.limit)["input_ids"])
            if count == 2 * self.limit or size >= min(len(text), _MOST_CHARACTERS):
                inputs = self.tokenizer(part, truncation=True, max_length=self.limit)
                return inputs, count > self.limit or size < len(text)
            size *= 4

    def _batches(self, lengths: Array) -> Iterator[Array]:
        """The places of texts of about one length. A text with no tokens is in no batch."""
        tokens = _CPU_BATCH if self.model.device.type == "cpu" else _GPU_BATCH
        # A decoder finds a text's last token by the padding id in its own config.
        padding = self.tokenizer.pad_token_id
        can_pad = padding is not None and padding == getattr(self.model.config, "pad_token_id", None)
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        while len(order):
            count = max(tokens // int(lengths[order[0]]), 1) if can_pad else 1
            yield order[:count]
            order = order[count:]

    def outputs(self, inputs: list[Any], are_numbers: bool) -> Array:
        config = self.model.config
        outputs = np.full((len(inputs), config.num_labels), np.nan)
        for places in self._batches(np.array([len(each["input_ids"]) for each in inputs])):
            batch = self.tokenizer.pad(
                [inputs[each] for each in places], padding=len(places) > 1, return_tensors="pt"
            )
            found = self.model(**batch.to(self.model.device)).logits
            if not are_numbers:
                found = (
                    found.sigmoid()
                    if config.problem_type == "multi_label_classification"
                    else found.softmax(-1)
                )
            outputs[places] = found.cpu().numpy()
        return outputs


class TransformersScorer(Classifier):
    @cached_property
    def _is_local(self) -> bool:
        return self.source.startswith(("/", ".", "~")) or Path(self.source).exists()

    @cached_property
    def _folder(self) -> Path:
        require(["torch", "transformers"], "transformers")
        if self._is_local:
            return Path(self.source).expanduser().absolute()
        from huggingface_hub import snapshot_download

        repo, _, revision = self.source.partition("@")
        with explain_hub_errors(self.source):
            folder = snapshot_download(
                repo, revision=revision or None, allow_patterns=_FILES, ignore_patterns="*/*"
            )
        return Path(folder)

    @cached_property
    def _config(self) -> _ModelConfig:
        try:
            config = msgspec.json.decode((self._folder / "config.json").read_bytes(), type=_ModelConfig)
            indexes = [
                msgspec.json.decode(path.read_bytes(), type=_WeightIndex)
                for path in self._folder.glob("*.safetensors.index.json")
            ]
        except (OSError, msgspec.MsgspecError) as error:
            raise UsageError(
                f"{self.source} is not a transformers model ({error}). Give a folder that `save_pretrained` "
                "wrote, or a name on the Hub."
            ) from None
        if "AutoModelForSequenceClassification" in config.auto_map:
            raise UsageError(
                f"{self.source} needs its own code, which is never run. Call it from a function."
            )
        if not all(each.endswith("ForSequenceClassification") for each in config.architectures or []):
            raise UsageError(
                f"{self.source} is not a classifier of texts. Give a ...ForSequenceClassification."
            )
        named = [
            config.transformers_weights,
            *(file for each in indexes for file in each.weight_map.values()),
        ]
        if not any(self._folder.glob("*.safetensors")) or not all(
            each.endswith(".safetensors") for each in named
        ):
            raise UsageError(
                f"The weights of {self.source} are not in safetensors, and a pickle is never loaded. "
                "If you trust it, load it with transformers and call `save_pretrained`."
            )
        if (self._folder / "adapter_config.json").exists():
            raise UsageError(f"{self.source} holds an adapter. Merge it into its model, and save that.")
        return config

    @cached_property
    def _gives_numbers(self) -> bool:
        """To transformers, one output is a regression unless the config says otherwise."""
        problem = self._config.problem_type
        return problem == "regression" or (
            len(self._config.id2label) == 1 and problem != "multi_label_classification"
        )

    def read_labels(self) -> list[str]:
        labels = [label for _, label in sorted(self._config.id2label.items())]
        if self._gives_numbers and len(labels) == 1:
            return []
        if self._gives_numbers and self.label is None:
            raise UsageError(
                f"{self.source} gives several numbers. Add #LABEL, with one of: {', '.join(labels)}."
            )
        return labels

    def settings(self) -> dict[str, Any]:
        columns = len(self.columns())
        files = sorted(path for pattern in _FILES for path in self._folder.glob(pattern))
        return {"model": content_hash(files), "label": self.label, "columns": columns}

    def portable_argument(self) -> str:
        """The Hub's cache names a folder after its commit, which every machine then fetches."""
        pinned = f"{self.source.partition('@')[0]}@{self._folder.name}"
        return self.with_label(self._folder if self._is_local else pinned)

    def wants_one_process(self) -> bool:
        import torch

        return bool(torch.cuda.device_count())  # Unlike `is_available`, this leaves CUDA unstarted.

    @cached_property
    def _loaded(self) -> _LoadedModel:
        self.columns()  # Nothing is loaded before the files have been checked.
        return _LoadedModel(self._folder, self.source)

    def __call__(self, block: Block) -> Any:
        with _one_thread():
            inputs, cut = zip(*map(self._loaded.encode, strings_of(block.said)))
            outputs = self._loaded.outputs(list(inputs), self._gives_numbers)
        return pa.table({**self.values_of(outputs), f"{COUNT}cut": flags(np.array(cut))})

    def notes(self, counts: Mapping[str, int], documents: int) -> list[str]:
        cut = f"{counts['cut']:,} of {plural(documents, 'document')}"
        return [f"{self.name} cut {cut} to the most tokens that its model reads."] if counts["cut"] else []
