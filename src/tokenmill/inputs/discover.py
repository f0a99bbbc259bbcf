"""Which files a build reads, and in what order: the order given, and by name within a folder or glob."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence

from tokenmill.config.options import Recipe
from tokenmill.config.units import plural
from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inputs import BY_SUFFIX, FORMATS, Kind, identify
from tokenmill.storage.sources import Listing, list_files

log = logging.getLogger(__name__)

# Notes end in .txt too, so only the other suffixes show that a file such as README.csv is data.
_DATA_SUFFIXES = "|".join(sorted(BY_SUFFIX.keys() - FORMATS["text"].suffixes))
# Files that lie beside data without being data. Such a file is still read if it is named by itself.
_COMPANION = re.compile(
    r"(tokenmill|dataset_infos?|dataset_dict)\.json|_success|thumbs\.db|desktop\.ini|~\$.*|.*\.complete"
    # Only in capitals may a word follow: LICENSE-MIT.txt is no data, but license-plates.txt is.
    r"|(readme|licen[cs]e|copying|notice|(?-i:README|LICEN[CS]E|COPYING|NOTICE)"
    rf"[.-](?!{_DATA_SUFFIXES})[a-z-]+)(\.(md|txt|rst))?",
    re.IGNORECASE,
)
_PROSE_OR_CODE = re.compile(
    r".*\.(md|markdown|rst|tex|html?|py|pyi|c|h|cc|cpp|hpp|rs|go|java|js|ts|sh|rb|sql)(\.(gz|zst|bz2|xz))?",
    re.IGNORECASE,
)


def kind_of(url: str, forced: str | None) -> Kind:
    name = re.sub(r"#\d+$", "", posixpath.basename(url.partition("::")[0]))
    kind = identify(name, "text" if not forced and _PROSE_OR_CODE.fullmatch(name) else forced)
    if kind is None:
        raise TokenmillError(
            f"The name of {url} does not say what format it is in. "
            f"Give --input-format ({', '.join(FORMATS)}), or leave the file out."
        )
    return kind


def _data_files(
    source: str, listing: Listing, forced: str | None, ours: Callable[[str], bool]
) -> list[Input]:
    if listing.how == "file":
        return listing.files
    ordered = listing.files
    if listing.how != "card":
        ordered = sorted(ordered, key=lambda file: file.url.split("/"))
    root = listing.root.partition("::")[0]
    paths = {file: file.url.partition("::")[0] for file in ordered}  # inside any archive
    # `datasets` saves a state.json beside its dataset_info.json. Any other may be data.
    infos = [path for path in paths.values() if path.endswith("/dataset_info.json")]
    states = {f"{posixpath.dirname(path)}/state.json" for path in infos}
    files = [
        file
        for file, path in paths.items()
        if not (
            "/." in path.removeprefix(root)
            or "/__MACOSX/" in path
            or _COMPANION.fullmatch(posixpath.basename(path))
            or path in states
            or ours(file.url)
        )
    ]
    prose = {file for file in files if _PROSE_OR_CODE.fullmatch(paths[file])}
    data = {file for file in files if file not in prose and identify(paths[file], None)}
    if listing.how == "card" and data:
        # As `datasets` does: a repository may hold the same records in a second format.
        formats = {file: kind_of(file.url, None).format for file in data}
        counts = Counter(formats.values())
        main = max(counts, key=lambda name: (counts[name], FORMATS[name].preference, name))
        data = {file for file in data if formats[file] == main}
    # Notes and scripts beside a folder's data are not data; a glob asks for what it matches.
    recognized = data | prose if listing.how == "glob" else data or prose
    wanted = set(files) if forced else recognized
    if not wanted:
        found = f", only files such as {files[0].url}" if files else ""
        advice = "Give their format with --input-format." if files else "Check the path."
        raise TokenmillError(f"{source} has no data files{found}. {advice}")
    if skipped := [file.url for file in files if file not in wanted]:
        message = "Not reading %s in %s, such as %s. To read other files, name them or give --input-format."
        log.warning(message, plural(len(skipped), "file"), source, skipped[0])
    return [file for file in files if file in wanted]


def discover(sources: Sequence[str], recipe: Recipe, ours: Callable[[str], bool]) -> list[Input]:
    """Each file once. `ours` says whether a URL belongs to the dataset that is being built."""
    if (recipe.subset or recipe.hub_split) and not any(source.startswith("hf://") for source in sources):
        raise UsageError("--subset and --hub-split choose among the files of an hf://datasets/... input.")
    listed = []
    for source in sources:
        listing = list_files(source, subset=recipe.subset, split=recipe.hub_split)
        listed += _data_files(source, listing, recipe.input_format, ours)
    files = {file.url: file for file in listed}
    if len(files) < len(listed):
        log.warning("%s named more than once, and read once.", plural(len(listed) - len(files), "file"))
    return list(files.values())
