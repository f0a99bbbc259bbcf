"""One data-parallel rank's batches. At step t, rank r of W gets the B positions from start + (t W + r) B."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, NoReturn, cast

import msgspec
import numpy as np

from tokenmill.config.units import parse_count
from tokenmill.errors import UsageError
from tokenmill.serve import state
from tokenmill.serve.layouts import Batch, View, as_tensors, import_torch, join
from tokenmill.serve.mix import Mix
from tokenmill.serve.turns import NO_DATALOADER, LoaderLock, LockedIterator, check_worker_rank
from tokenmill.storage import is_url
from tokenmill.storage.background import Background

log = logging.getLogger(__name__)

_AT_A_TIME = 4096  # positions; NumPy's overhead for a call is then microseconds a batch
_PREFETCH, _REMOTE_PREFETCH, _REMOTE_THREADS = 4, 16, 8
_WORTH_HIDING = 0.001  # Reading ahead pays once a batch takes this many seconds on average.
_GRACE = 0.05  # seconds, for a pause that is not the storage's doing


def _ranks(dp_rank: int | None, dp_size: int | None) -> tuple[int, int]:
    world = os.environ.get("WORLD_SIZE", "1")
    if (dp_rank is None or dp_size is None) and world.isdecimal() and int(world) > 1:
        raise UsageError(
            f"WORLD_SIZE is {world}, so give dp_rank and dp_size. With plain data parallelism they are the global "
            "rank and world size; with tensor or pipeline parallelism they are not."
        )
    size = parse_count(1 if dp_size is None else dp_size, "dp_size")
    rank = parse_count(dp_rank or 0, "dp_rank", least=0)
    if (dp_rank is None and size > 1) or rank >= size:
        raise UsageError(f"dp_rank must be from 0 to {size - 1}, not {dp_rank}.")
    return rank, size


def _device(device: Any) -> Any:
    try:
        return import_torch().device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device cannot be {device!r}: {error}") from None


class Loader:
    """Yields dicts of NumPy arrays, or of torch tensors on `device`. Every rank makes the same number of steps.

    Training drops the samples that do not fill a last step, and says so. Validation pads that step with
    untrained rows, and starts over each time it is iterated. `drop_last` chooses otherwise.
    Threads may share a Loader, and other processes may not.
    """

    def __init__(
        self,
        mix: Mix,
        batch_size: int,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        *,
        start: int | str = 0,
        layout: str | None = None,
        with_source: bool = False,
        device: Any = None,
        prefetch: int | None = None,
        drop_last: bool | None = None,
    ) -> None:
        if not isinstance(mix, Mix):
            raise UsageError(
                f"A Loader takes a Mix, not {mix!r}. Write tm.Loader(tm.Mix(path, seq_len=2048), ...)."
            )
        self._view = View(mix, layout, with_source=with_source)
        mix = cast(Mix, self._view.mix)  # the "padded" layout serves it unpacked
        self.mix, self.batch_size = mix, parse_count(batch_size, "batch_size")
        self.dp_rank, self.dp_size = _ranks(dp_rank, dp_size)
        self.global_batch = self.batch_size * self.dp_size
        self.position = parse_count(start, "start", least=0)  # samples served so far, over all ranks
        self.drop_last = not mix.is_validation if drop_last is None else drop_last
        self._skipped: list[tuple[int, int]] = []
        self._device = None if device is None else _device(device)
        self._remote = any(is_url(str(source.path)) for source in mix.sources)
        default = _REMOTE_PREFETCH if self._remote else _PREFETCH
        self._prefetch = parse_count(default if prefetch is None else prefetch, "prefetch", least=0)
        self._iterated = False  # since it was made or given a state
        # From the page cache a batch costs less than handing it over from a thread would.
        self._on_demand = prefetch is None and not self._remote
        self._jumps = 0  # counts the changes of course that make prefetched batches wrong
        self._lock = LoaderLock()
        self._last_pass = (0, 0)  # how many passes have begun, and the thread that began the last
        if self.position > len(mix):
            raise UsageError(f"start is {self.position:,}, but the mix has only {len(mix):,} samples.")
        if self.drop_last and len(mix) < self.global_batch:
            raise UsageError(
                f"The mix has {len(mix):,} samples, fewer than one step of {self.global_batch:,}. Raise its budget, "
                "lower the batch, or pass drop_last=False."
            )
        if self.dp_rank == 0:
            for warning in mix.summary()["warnings"][len(mix.notes) :][:10]:  # Its notes were logged already.
                log.warning("%s", warning)

    def _runs(self) -> Iterator[range]:
        """The first position of each step that is still to come, in runs between the skipped ranges."""
        position, size = self.position, self.global_batch
        end = len(self.mix) - size + 1 if self.drop_last else len(self.mix)
        for start, stop in sorted(self._skipped):
            if position < stop:
                yield range(position, min(start - size + 1, end), size)
                position = stop
        yield range(position, end, size)

    def __len__(self) -> int:
        """The steps that are left."""
        return sum(map(len, self._runs()))

    def _next_position(self) -> int:
        return next((run.start for run in self._runs() if run), self.position)

    @property
    def step(self) -> int:
        """The number of the next step, as `tokenmill mix --step` and `skip` count them."""
        return self._next_position() // self.global_batch

    @property
    def dropped(self) -> int:
        """The samples at the end that do not fill a step."""
        return max(len(self.mix) - [*self._runs()][-1].start, 0) % self.global_batch if self.drop_last else 0

    def skip(self, steps: int | range) -> None:
        """Leave out the next few steps, or a range of them such as range(1200, 1300). Call it on every rank.

        Later steps keep their samples and numbers, and the saved state remembers the range.
        """
        with self._lock:
            size = self.global_batch
            if not isinstance(steps, range):
                start = self._next_position()
                stop = start + parse_count(steps, "steps", least=0) * size
            elif steps.step == 1 and steps.start >= 0:
                offset = self.position % size
                start, stop = steps.start * size + offset, steps.stop * size + offset
            else:
                raise UsageError(f"skip takes a count of steps, or a range of consecutive ones, not {steps}.")
            if start < stop:
                self._skipped = sorted({*self._skipped, (start, stop)})
            if start <= self.position < stop:
                self.position = min(stop, len(self.mix))
            self._jumps += 1

    def state_dict(self) -> dict[str, Any]:
        """A small state that fits in JSON. It counts the batches handed over, never those prefetched."""
        return msgspec.structs.asdict(state.describe(self.mix, self.position, self._skipped))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from a saved state, at any dp_size and batch size."""
        with self._lock:
            self.position, skipped = state.restore(self.mix, saved)
            self._skipped = sorted({*self._skipped, *skipped})
            self._iterated = False
            self._jumps += 1

    def _plans(self) -> Iterator[tuple[int, list[int], list[int]]]:
        """For each step: the position after it, and this rank's sources and samples."""
        own = np.arange(self.batch_size) + self.dp_rank * self.batch_size
        count = max(_AT_A_TIME // self.batch_size, 1)
        for run in list(self._runs()):
            for first in range(0, len(run), count):
                steps = run[first : first + count]
                positions = (np.array(steps)[:, None] + own).reshape(-1)
                sources, samples = self.mix.order(np.minimum(positions, len(self.mix) - 1))
                sources[positions >= len(self.mix)] = -1
                afters = (min(step + self.global_batch, len(self.mix)) for step in steps)
                yield from zip(
                    afters, sources.reshape(len(steps), -1).tolist(), samples.reshape(len(steps), -1).tolist()
                )

    def _make(self, after: int, sources: list[int], samples: list[int]) -> tuple[int, Batch]:
        return after, join(self._view.gather(sources, samples))

    def _batches(self) -> Iterator[tuple[int, Batch]]:
        """Each batch, with the position after it. Threads take over once reading on demand proves slow."""
        plans = self._plans()
        if self._on_demand or not self._prefetch:
            behind = 0.0
            for plan in plans:
                started = time.perf_counter()
                made = self._make(*plan)
                behind = max(behind + time.perf_counter() - started - _WORTH_HIDING, 0)
                yield made
                if behind > _GRACE and self._prefetch:
                    break
        background = Background(_REMOTE_THREADS if self._remote else 1)
        try:
            ahead: deque[Future[tuple[int, Batch]]] = deque()
            while True:
                wanted = islice(plans, self._prefetch + 1 - len(ahead))
                ahead.extend(background.submit(partial(self._make, *plan)) for plan in wanted)
                if not ahead:
                    return
                yield ahead.popleft().result()
        finally:
            background.close()

    def _to_device(self, tensor: Any) -> Any:
        assert self._device is not None
        if self._device.type == "cuda":  # from pinned memory, the copy does not hold up the host
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def __getitem__(self, index: object) -> NoReturn:
        """torch's DataLoader takes a Loader for a list of samples, and ends up here."""
        raise UsageError(f"A Loader cannot be indexed, or be a DataLoader's dataset. {NO_DATALOADER}")

    def __iter__(self) -> Iterator[Batch]:
        return LockedIterator(self._pass(), self._lock)

    def _check_not_restarted(self, own: tuple[int, int]) -> None:
        if self.mix.is_validation and self._last_pass != own and self._last_pass[1] != threading.get_ident():
            raise UsageError(
                "Another thread started this validation Loader over in the middle of a pass, so samples would "
                "repeat. Let the threads share one iter(loader), or give each a Loader of its own."
            )

    def _pass(self) -> Generator[Batch, None, None]:
        check_worker_rank(self.dp_rank, self.dp_size)
        own = self._last_pass = (self._last_pass[0] + 1, threading.get_ident())
        # A validation pass that was cut short must not shorten the next, or their losses would not compare.
        if self.mix.is_validation and (self._iterated or not len(self)):
            self.position = 0
        self._iterated = True
        if self.dp_rank == 0 and len(self) and self.dropped:
            unserved = f"{self.dropped} of {len(self.mix)}"
            log.warning("The last %s samples do not fill a step, and will not be served.", unserved)
        while len(self):
            jumps = self._jumps
            for self.position, batch in self._batches():  # noqa: B020
                served = self.position
                yield batch if self._device is None else as_tensors(batch, self._to_device)
                self._check_not_restarted(own)
                if (jumps, served) != (self._jumps, self.position):
                    break
        if self.mix.is_validation:  # so that a total divided by len(loader) is a mean
            self.position = 0
