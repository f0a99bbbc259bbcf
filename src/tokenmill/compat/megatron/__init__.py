"""Megatron-Core's dataset classes under their own names, with its samples in its order."""

from typing import TYPE_CHECKING

from tokenmill.lazy import exports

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
__getattr__ = exports(
    __name__,
    {
        "BlendedDataset": "blended",
        "BlendedMegatronDatasetBuilder": "blended",
        "GPTDataset": "gpt",
        "GPTDatasetConfig": "config",
        "IndexedDataset": "indexed",
        "IndexedDatasetBuilder": "indexed",
        "MegatronPretrainingRandomSampler": "samplers",
        "MegatronPretrainingSampler": "samplers",
        "MockGPTDataset": "gpt",
        "Split": "config",
        "get_blend_from_list": "config",
        "mix_provider": "provider",
    },
)
