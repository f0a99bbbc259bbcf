from .blended import BlendedMTFDataset as BlendedMTFDataset
from .blended import build_blended_mtf_dataset as build_blended_mtf_dataset
from .mtf import DecoderPackedMTFDataset as DecoderPackedMTFDataset
from .mtf import MTFDataset as MTFDataset
from .mtf import get_packed_indexed_dataset as get_packed_indexed_dataset
from .provider import train_valid_test_datasets_provider as train_valid_test_datasets_provider
