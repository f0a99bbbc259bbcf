"""Regrouping documents that are already tokenized.

    select ─► scatter (only to shuffle) ─► layout ─► write

Select and layout look at a few bytes of each document, and are one task each. Scatter and write move the
tokens, in parallel. Every task leaves a receipt, and holds a bounded amount in memory.
"""
