"""What a tokenizer is, where it comes from, and what goes around each document."""

from tokenmill.tokenizer.base import Tokenizer
from tokenmill.tokenizer.loading import resolve

__all__ = ["Tokenizer", "resolve"]
