"""Serving batches. Any position in a run is computed, not replayed, by three maps with no table per sample:

position ── blend ──► (source, draw) ── permute ──► (source, sample) ── locate ──► token spans
"""
