"""Finding the items of benchmarks in a dataset, and marking the documents that hold them."""
