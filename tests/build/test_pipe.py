import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenmill.core.arrays import ORIGIN
from tokenmill.pipeline.executors.process import Pipe


def test_arrays_of_any_layout_arrive_whole_and_in_order():
    grid = np.arange(1 << 20).reshape(1024, -1)
    sent = [grid, grid.T, grid[::3, 1::2], grid[:0], np.ones(5, ORIGIN), np.frombuffer(b"abcd", "<u2")]
    ours, theirs = Pipe.pair()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: [theirs.send(array) for array in sent])
        for array in sent:
            received = ours.receive()
            np.testing.assert_array_equal(received, array, strict=True)
            assert received.flags.writeable == array.flags.writeable


def test_a_message_that_cannot_be_pickled_spoils_no_later_one():
    ours, theirs = Pipe.pair()
    with pytest.raises(TypeError):
        theirs.send([bytes(70_000), (n for n in ())])
    theirs.send("next")
    assert ours.receive() == "next"


def test_a_message_cut_anywhere_is_the_end_of_the_pipe():
    whole = pickle.dumps((pickle.dumps("done"), [bytearray(70_000)]), 5)
    for cut in [*range(60), *range(len(whole) - 20, len(whole))]:
        ours, theirs = socket.socketpair()
        pipe = Pipe(ours)
        with theirs, ThreadPoolExecutor(1) as thread:
            received = thread.submit(pipe.receive)
            theirs.sendall(whole[:cut])
            theirs.close()
        with pytest.raises(EOFError):
            received.result()
        pipe.close()
