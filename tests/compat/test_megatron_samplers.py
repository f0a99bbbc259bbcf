import ast
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tokenmill.compat import megatron as ours
from tokenmill.errors import UsageError


@pytest.fixture(scope="module")
def theirs():
    """Only the classes of Megatron's file, whose imports need a GPU stack."""
    root = Path(next(iter(find_spec("megatron").submodule_search_locations)))
    tree = ast.parse((root / "training/datasets/data_samplers.py").read_text())
    tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    names = {"torch": torch, "Dataset": torch.utils.data.Dataset}
    exec(compile(tree, "data_samplers.py", "exec"), names)
    return names


@pytest.mark.parametrize("flag", [False, True])
def test_both_samplers_give_megatrons_batches(theirs, flag):
    rng = random.Random(0)
    for _ in range(300):
        size, ranks = rng.randint(1, 5), rng.randint(1, 4)
        total, rest = rng.randint(size * ranks, 90), (size, rng.randrange(ranks), ranks, flag)
        for name, first in (
            ("MegatronPretrainingSampler", (total, rng.randrange(total))),
            ("MegatronPretrainingRandomSampler", (None, total, rng.randrange(40) * size * ranks)),
        ):
            got, want = getattr(ours, name)(*first, *rest), theirs[name](*first, *rest)
            for _ in range(3):
                assert list(got) == list(want)
                assert (len(got), got.consumed_samples) == (len(want), want.consumed_samples)


def test_a_sampler_with_nothing_to_give_is_refused():
    with pytest.raises(UsageError, match="consumed"):
        ours.MegatronPretrainingSampler(8, 8, 2, 0, 1)
    with pytest.raises(UsageError, match="at least 4"):
        list(ours.MegatronPretrainingRandomSampler(None, 3, 0, 2, 0, 2, True))
