"""The plan: what a dataset is made from, with which settings, and in which pieces."""
