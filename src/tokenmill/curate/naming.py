from tokenmill.curate.corpus import Named, OneDataset, name_datasets

__all__ = ["Named", "OneDataset", "name_datasets"]
