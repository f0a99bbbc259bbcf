"""Serving batches. Any position in a run is computed, not replayed, by three maps with no table per sample:

position ── blend ──► (source, draw) ── shuffle ──► (source, sample) ── cut ──► ranges of stored tokens
"""
