"""A Loader as a torch dataset. It has a module of its own, so that a spawned worker can import it."""

from torch.utils.data import IterableDataset


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader
