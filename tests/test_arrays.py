import numpy as np
import pytest

from tokenmill.core.arrays import ORIGIN, Documents, Fingerprint, offsets_of

ROWS = [[1], [2, 3], [], [4, 5, 6]]


def make(rows, dtype="uint16"):
    ids = np.array([id for row in rows for id in row], dtype)
    return Documents(ids, offsets_of([len(row) for row in rows]), np.zeros(len(rows), ORIGIN))


def test_offsets_do_not_wrap():
    assert offsets_of(np.full(3, 2**31 - 1, np.int32)).tolist() == [n * (2**31 - 1) for n in range(4)]


@pytest.mark.parametrize("which", [[], [0, 1], [3, 0, 2, 3]])
def test_selecting_documents(which):
    chosen, expected = make(ROWS)[np.array(which, int)], make([ROWS[n] for n in which])
    assert (chosen.ids.tolist(), chosen.offsets.tolist()) == (
        expected.ids.tolist(),
        expected.offsets.tolist(),
    )


@pytest.mark.parametrize("cut", range(5))
def test_a_fingerprint_ignores_cuts_and_width(cut):
    parts = Fingerprint.of(make(ROWS[:cut])) + Fingerprint.of(make(ROWS[cut:], "int32"))
    assert Fingerprint.parse(str(parts), 4) == Fingerprint.of(make(ROWS))


@pytest.mark.parametrize("other", [ROWS[::-1], [[1, 2], [3], [], [4, 5, 6]], [[7], *ROWS[1:]]])
def test_a_fingerprint_sees_order_boundaries_and_ids(other):
    assert Fingerprint.of(make(other)) != Fingerprint.of(make(ROWS))
