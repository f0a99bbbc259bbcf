"""Regrouping documents that are already tokenized.

    check ─► [deal ─► match] ─► [weigh ─► limit] ─► select ─► [scatter ─► merge ─► order] ─► layout ─► write

The stages up to select decide each document's fate from a few bytes of it. Scatter, merge and write move the
tokens. Only limit and layout are one item each, and they read only around the places where they cut.
"""
