"""A corpus, and a bare file of ids such as nanoGPT's own script writes."""

import numpy as np
from manual_inputs.building import write_corpus


def prepare(folder):
    write_corpus(folder)
    np.array([15496, 995, 13, 50256, 10248, 3329, 13, 50256], np.uint16).tofile(folder / "train.bin")
