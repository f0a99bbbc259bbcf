"""Megatron's batch samplers. `consumed_samples` counts over all ranks, and is all that a resume needs."""

from collections.abc import Iterator
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.serve.layouts import import_torch


class _Sampler:
    def __init__(self, total: int, consumed: int, micro_batch_size: int, rank: int, ranks: int) -> None:
        if total <= 0 or micro_batch_size <= 0 or not 0 <= rank < ranks:
            raise UsageError(
                "A sampler needs samples, a micro batch above 0, and a rank below the number of ranks."
            )
        self.total_samples, self.consumed_samples, self.micro_batch_size = total, consumed, micro_batch_size
        self.data_parallel_rank, self.data_parallel_size = rank, ranks
        self.micro_batch_times_data_parallel_size = micro_batch_size * ranks

    def __len__(self) -> int:
        """Samples, not batches, as in the original."""
        return self.total_samples


class MegatronPretrainingSampler(_Sampler):
    """Yields one rank's micro-batches of sample numbers in order, from `consumed_samples` on."""

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(
            total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size
        )
        if consumed_samples >= total_samples:
            raise UsageError(
                f"All {total_samples:,} samples are consumed. Build the dataset for a longer run."
            )
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        step, own = self.micro_batch_times_data_parallel_size, self.data_parallel_rank * self.micro_batch_size
        stop = self.total_samples - step + 1 if self.drop_last else self.total_samples
        for first in range(self.consumed_samples, stop, step):
            yield list(range(first + own, min(first + own + self.micro_batch_size, self.total_samples)))


class MegatronPretrainingRandomSampler(_Sampler):
    """Yields one rank's micro-batches of sample numbers. A pass is an epoch, shuffled by its number alone."""

    def __init__(
        self,
        dataset: Any,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        data_sharding: bool,
    ) -> None:
        super().__init__(
            total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size
        )
        self.dataset, self.data_sharding = dataset, data_sharding

    def __iter__(self) -> Iterator[list[int]]:
        torch, step, size = import_torch(), self.micro_batch_times_data_parallel_size, self.micro_batch_size
        if self.total_samples < step or self.consumed_samples % step:
            raise UsageError(f"There must be at least {step} samples, and a multiple of that consumed.")
        self.epoch, done = divmod(self.consumed_samples, self.total_samples // step * step)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        generator = torch.Generator().manual_seed(self.epoch)
        if self.data_sharding:
            share = self.total_samples // step * size
            order = torch.randperm(share, generator=generator)[done // self.data_parallel_size :]
            order += self.data_parallel_rank * share
        else:
            order = torch.randperm(self.total_samples // size * size, generator=generator)
            order = order[done + self.data_parallel_rank :: self.data_parallel_size]
        for first in range(0, len(order) - size + 1, size):
            self.consumed_samples += step
            yield order[first : first + size].tolist()
