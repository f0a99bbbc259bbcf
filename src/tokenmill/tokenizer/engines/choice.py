"""Chooses the engine that runs a tokenizer."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.engines.base import Engine, Reference, attempt
from tokenmill.tokenizer.engines.conversion import Normalized, Twin
from tokenmill.tokenizer.engines.cuts import Seams
from tokenmill.tokenizer.engines.encoder import Encoder
from tokenmill.tokenizer.engines.fastokens import Fastokens, can_cut
from tokenmill.tokenizer.engines.gigatoken import Gigatoken
from tokenmill.tokenizer.engines.preload import finish_loading, splits_digits
from tokenmill.tokenizer.engines.probe import Vetted, check_patterns, overlapping_markers, probe, witness
from tokenmill.tokenizer.engines.versions import is_swept
from tokenmill.tokenizer.huggingface import HuggingFace

# In order of preference. On byte-level vocabularies such as GPT-2's, gigatoken makes a build no faster.
ENGINES: dict[str, Callable[[Any, bool], Engine]] = {
    "fastokens": Fastokens,
    "gigatoken": Gigatoken,
    "reference": Reference,
}
# For each other kind of tokenizer that the engines can run, the module and function that makes its twin.
_TWINS = {"ranks": "rank_twin", "pieces": "piece_twin"}


def choose(tokenizer: Tokenizer, special_text: str, wanted: str = "auto") -> Encoder:
    """The first engine that loads the tokenizer and passes the probe. It is safe to fork afterwards."""
    known = ["auto", *ENGINES]
    if wanted not in known:
        raise UsageError(f"There is no engine {wanted!r}. {choices(wanted, known)}")
    if special_text not in ("plain", "token"):
        raise UsageError(f"--special-text takes plain or token, not {special_text!r}.")
    plain = special_text == "plain"
    reference = Reference(tokenizer.in_full() if wanted == "reference" else tokenizer, plain)
    finish_loading()
    twin = None if wanted == "reference" else attempt(_as_json, tokenizer)
    described = twin if isinstance(twin, HuggingFace) else tokenizer

    def start(name: str) -> Encoder:
        if name == "reference":
            return Encoder(name, reference, reference)
        if not isinstance(twin, HuggingFace):
            raise ValueError(twin)
        check_patterns(twin)
        if isinstance(twin, Twin):
            return _start_twin(name, twin, tokenizer, reference, plain)
        return _start_own(name, twin, reference, plain)

    refusals: list[str] = []
    for name in _candidates(described, wanted):
        encoder = attempt(start, name)
        if isinstance(encoder, Encoder):
            encoder.note = "; ".join(refusals) or None
            encoder.seams = Seams(tokenizer, described) if isinstance(described, HuggingFace) else None
            encoder.unknown_id = tokenizer.unknown_id
            return encoder
        reason = str(encoder).strip().partition("\n")[0]
        refusals.append(f"not {name}: {reason[:200]}")
    raise TokenmillError(
        f"--engine {wanted} cannot run {tokenizer.name} ({'; '.join(refusals)}). Leave it out."
    )


def _as_json(tokenizer: Tokenizer) -> HuggingFace:
    """What the fast engines load. Each converter is imported only for its kind, as it brings in that library."""
    if isinstance(tokenizer, HuggingFace):
        return tokenizer
    if tokenizer.kind not in _TWINS:
        raise ValueError("it needs a tokenizer.json")
    name = _TWINS[tokenizer.kind]
    return getattr(import_module(f"{__package__}.{name}"), name)(tokenizer)


def _start_own(name: str, tokenizer: HuggingFace, reference: Engine, plain: bool) -> Encoder:
    forbidden = list(tokenizer.leaking_tokens.values()) if plain else []
    routed = overlapping_markers(tokenizer) if plain else []
    engine = ENGINES[name](tokenizer, plain)
    if not is_swept(name, tokenizer.steps("normalizer")):
        engine = _vetted(name, engine, reference, tokenizer)
    encoder = Encoder(name, engine, reference, forbidden, routed)
    probe(encoder, reference, [token["content"] for token in tokenizer.added_tokens])
    return encoder


def _twin_engine(name: str, twin: HuggingFace, plain: bool) -> Engine:
    engine = ENGINES[name](twin, plain)
    return Normalized(engine, twin.normalize) if isinstance(twin, Twin) and twin.normalize else engine


def _start_twin(name: str, twin: Twin, tokenizer: Tokenizer, reference: Engine, plain: bool) -> Encoder:
    engine = _twin_engine(name, twin, plain)
    if not (twin.has_swept_rule and is_swept(name, [], str(tokenizer.library))):
        if small := twin.witness:
            engine = Vetted(engine, _twin_engine(name, _as_json(small), True), Reference(small, True))
        else:
            engine = Vetted(engine, engine, reference)
    markers = list(tokenizer.special_tokens)
    routed = twin.routed if plain or twin.knows_markers else [*twin.routed, *markers]
    encoder = Encoder(name, engine, reference, routed=routed)
    probe(encoder, reference, [*dict.fromkeys([*markers, *(t["content"] for t in twin.added_tokens)])])
    return encoder


def _vetted(name: str, engine: Engine, reference: Engine, tokenizer: HuggingFace) -> Engine:
    """Wrap an engine whose faults are not known, so that it checks each character that it meets."""
    steps, pipeline = tokenizer.steps("pre_tokenizer"), tokenizer.pipeline
    if all(step["type"] != "ByteLevel" for step in steps):
        # Such a vocabulary spells a new character in bytes that no merge joins, so it hides nothing.
        return Vetted(engine, engine, reference)
    # Where tokenmill cuts out the digits itself, the engine runs only the second step.
    cuts_digits = splits_digits(tokenizer) and can_cut(tokenizer)
    small = witness(pipeline["normalizer"], steps[1] if cuts_digits else pipeline["pre_tokenizer"])
    return Vetted(engine, ENGINES[name](small, True), Reference(small, True))


def _candidates(tokenizer: Tokenizer, wanted: str) -> list[str]:
    """The engines to try, best first."""
    if wanted != "auto":
        return [wanted]
    if tokenizer.kind == "raw":
        return ["reference"]  # Nothing is faster than a copy.
    if isinstance(tokenizer, HuggingFace) and tokenizer.pipeline["model"].get("byte_fallback"):
        # SentencePiece-style BPE runs faster on gigatoken, even if fastokens is given a split into words.
        return sorted(ENGINES, key=lambda name: name != "gigatoken")
    return list(ENGINES)
