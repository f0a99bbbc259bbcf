"""Slurm: its commands, the record of what was submitted, and the executor that uses both."""
