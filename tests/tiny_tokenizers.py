"""Small tokenizers with the pipelines of well-known models, trained on the spot."""

import argparse
import inspect
import io
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

BOS, EOS = "<|begin|>", "<|end|>"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPLITS = {
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
FAMILIES = (*SPLITS, "llama2", "metaspace", "sentencepiece")


def train(family: str, folder: Path, size: int = 1000, lines: tuple[str, ...] = ()) -> Path:
    """Save a tokenizer of one of FAMILIES in `folder`, and return the folder.

    All have BOS and EOS; llama3, llama2 and metaspace add the BOS themselves. "sentencepiece" is a
    tokenizer.model and the others are a tokenizer.json.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if family == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(_sentencepiece())
    else:
        (folder / "tokenizer.json").write_text(_tokenizer_json(family, size, lines), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS}))
    return folder


def _corpus() -> list[str]:
    # The last line gives merges to characters that engines split wrongly, so that their ids show it.
    odd = "t'ſ'ſ it's \u180e' \u088f's \ua7ce'e naïve 你好 привет 123456\n"
    return inspect.getsource(argparse).splitlines(keepends=True)[:1200] + [odd] * 50


@cache
def _tokenizer_json(family: str, size: int, lines: tuple[str, ...]) -> str:
    tokenizer = (_byte_level if family in SPLITS else _byte_fallback)(family, size, lines or _corpus())
    if family not in ("qwen", "o200k"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
        )
    return tokenizer.to_str()


def _byte_level(family: str, size: int, lines: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=family != "qwen"))
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLITS[family]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.add_special_tokens([BOS, EOS])
    if family == "qwen":
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def _byte_fallback(family: str, size: int, lines: Sequence[str]) -> Tokenizer:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", BOS, EOS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    learner.train_from_iterator([line.rstrip("\n") for line in lines], trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(
        models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    if family == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(first[:3])
    return tokenizer


@cache
def _sentencepiece() -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        bos_piece=BOS,
        eos_piece=EOS,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
