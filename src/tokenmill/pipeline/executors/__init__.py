"""Where work runs. An executor does the items of stages, and knows no stage by its name."""
