"""MindSpeed-LLM's instruction datasets and its FSDP2 provider, under their own names.

Where the original reads global arguments, these take `args=` and `tokenizer=`.
"""

from typing import TYPE_CHECKING

from tokenmill.lazy import exports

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
__getattr__ = exports(
    __name__,
    {
        "BlendedMTFDataset": "blended",
        "DecoderPackedMTFDataset": "mtf",
        "MTFDataset": "mtf",
        "build_blended_mtf_dataset": "blended",
        "get_packed_indexed_dataset": "mtf",
        "train_valid_test_datasets_provider": "provider",
    },
)
