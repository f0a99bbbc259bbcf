"""The tutorial's corpus."""

import runpy


def prepare(folder):
    runpy.run_path(str(folder / "examples/stories.py"), run_name="__main__")
