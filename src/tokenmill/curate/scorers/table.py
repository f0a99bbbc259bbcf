"""Every kind of scorer. Its module is imported only when it is used."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenmill.curate.scorers.base import Scorer


class ScorerKind(NamedTuple):
    form: str  # As it is written after --with.
    module: str
    class_name: str


KINDS = {
    "rules": ScorerKind("rules", "rules", "RulesScorer"),
    "language": ScorerKind("language", "language", "LanguageScorer"),
    "pii": ScorerKind("pii", "pii", "PiiScorer"),
    "regex": ScorerKind("NAME=regex:PATTERN", "regex", "RegexScorer"),
    "fasttext": ScorerKind("NAME=fasttext:FILE", "fasttext", "FastTextScorer"),
    "hf": ScorerKind("NAME=hf:MODEL", "transformers", "TransformersScorer"),
    "learned": ScorerKind("NAME=FILE.npz", "learned", "LearnedScorer"),
    "function": ScorerKind("NAME=module:function", "function", "FunctionScorer"),
}


def make_scorer(kind: str, name: str, argument: str) -> "Scorer":
    module = import_module(f"{__package__}.{KINDS[kind].module}")
    scorer: Scorer = getattr(module, KINDS[kind].class_name)(name, argument)
    return scorer
