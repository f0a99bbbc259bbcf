"""MindSpeed-LLM's instruction datasets and its FSDP2 provider, under their own names.

Where the original reads global arguments, these take `args=` and `tokenizer=`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.compat.mindspeed.blended import BlendedMTFDataset, build_blended_mtf_dataset
    from tokenmill.compat.mindspeed.mtf import DecoderPackedMTFDataset, MTFDataset, get_packed_indexed_dataset
    from tokenmill.compat.mindspeed.provider import train_valid_test_datasets_provider

__all__ = [
    "BlendedMTFDataset",
    "DecoderPackedMTFDataset",
    "MTFDataset",
    "build_blended_mtf_dataset",
    "get_packed_indexed_dataset",
    "train_valid_test_datasets_provider",
]


def __getattr__(name: str) -> Any:
    for module in ("mtf", "blended", "provider") if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
