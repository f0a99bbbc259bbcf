"""Megatron-Core's dataset classes under their own names, with its samples in its order."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.compat.megatron.blended import BlendedDataset, BlendedMegatronDatasetBuilder
    from tokenmill.compat.megatron.config import GPTDatasetConfig, Split, get_blend_from_list
    from tokenmill.compat.megatron.gpt import GPTDataset, MockGPTDataset
    from tokenmill.compat.megatron.indexed import IndexedDataset, IndexedDatasetBuilder
    from tokenmill.compat.megatron.provider import mix_provider
    from tokenmill.compat.megatron.samplers import (
        MegatronPretrainingRandomSampler,
        MegatronPretrainingSampler,
    )

__all__ = [
    "BlendedDataset",
    "BlendedMegatronDatasetBuilder",
    "GPTDataset",
    "GPTDatasetConfig",
    "IndexedDataset",
    "IndexedDatasetBuilder",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "MockGPTDataset",
    "Split",
    "get_blend_from_list",
    "mix_provider",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `tokenmill preprocess` loads no more than it needs."""
    for module in ("config", "indexed", "samplers", "gpt", "blended", "provider") if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
