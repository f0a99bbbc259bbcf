"""A Mix in Megatron's training loop, for runs that need not keep Megatron's own order."""

from collections.abc import Callable, Sequence

from tokenmill.serve.layouts import View
from tokenmill.serve.mix import Mix
from tokenmill.storage import PathLike

Splits = tuple[View | None, ...]


def mix_provider(
    train: Mix | PathLike, valid: Mix | PathLike | None = None, test: Mix | PathLike | None = None
) -> Callable[..., Splits]:
    """What `pretrain` takes as its dataset provider. Each split is a Mix or a mix file, and gets the length that
    Megatron asks for. Use `--dataloader-type single`, since a Mix is already shuffled."""

    def provide(sizes: Sequence[int | None], vp_stage: int | None = None) -> Splits:
        mixes = (
            given if given is None or isinstance(given, Mix) else Mix.load(given)
            for given in (train, valid, test)
        )
        return tuple(
            (mix.with_length(size) if size else mix).view("megatron") if mix else None
            for mix, size in zip(mixes, sizes)
        )

    provide.is_distributed = True  # type: ignore[attr-defined]  # every rank makes its own, with no barrier
    return provide
