"""Reading back what was built."""

from pathlib import Path


def documents(dataset):
    return [dataset.text(number) for number in range(len(dataset))]


def published(folder):
    """The bytes of every file but the bookkeeping that names the inputs' paths and versions."""
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    private = (".tokenmill/built.json", ".tokenmill/inputs.json")
    return {name: path.read_bytes() for name, path in files.items() if name not in private}
