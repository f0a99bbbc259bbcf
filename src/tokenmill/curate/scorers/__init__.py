"""What `score --with` takes. A scorer is a module here, with a subclass of `base.Scorer`, and a line in `table`."""
