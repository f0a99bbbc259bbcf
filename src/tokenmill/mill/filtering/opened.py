"""The files that a filter reads while it loads, such as a block list or a second module.

A new process loads the filter once more and watches. An audit hook can never be removed, so the caller's
process must not get one, and a module that is already imported there would open nothing.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from tokenmill.mill.filtering.installed import is_installed
from tokenmill.mill.filtering.names import construct, find, parse_name
from tokenmill.secrecy import masked_call

log = logging.getLogger(__name__)

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import watch; watch(sys.argv[1])"


class FilesOpened(NamedTuple):
    at_import: list[str]
    at_construction: list[str]
    modules: dict[str, str]  # The file of each of the user's other modules that it imports.


def files_opened(name: str) -> FilesOpened:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "opened.json")
        command = [sys.executable, "-c", _START, str(report), *map(str, sys.path), os.getcwd()]
        # The name may hold a key, and every user of the machine can see a command line.
        subprocess.run(command, input=json.dumps(name).encode(), capture_output=True, check=False)
        if report.exists():
            return FilesOpened(*json.loads(report.read_text()))
    log.warning(
        "--filter %s does not load in a new process, so a change to a file it reads goes unseen.",
        masked_call(name),
    )
    return FilesOpened([], [], {})


def _package_being_imported() -> str | None:
    """The installed package whose import is running now, if it is one."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame and is_installed(frame.f_code.co_filename):
        return frame.f_globals.get("__name__", "").partition(".")[0]
    return None


def _is_data(path: str, package: str) -> bool:
    """Code, the system's state and other packages' files differ between machines, and are not the user's."""
    if path.endswith((".py", ".pyc")) or path.startswith(("/proc/", "/sys/")) or not os.path.isfile(path):
        return False
    if Path(path).parent.suffix in (".dist-info", ".egg-info") or path in sys.path:
        return False
    return package in Path(path).parts or not is_installed(path)


def _own_modules(names: set[str]) -> dict[str, str]:
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sorted(names)}
    return {
        name: os.path.abspath(file)
        for name, file in files.items()
        if file and os.path.isfile(file) and not is_installed(file) and name.partition(".")[0] != "tokenmill"
    }


def watch(report: str) -> None:
    """The body of the new process."""
    name = parse_name(json.load(sys.stdin))
    package = name.module.partition(".")[0]
    read: list[str] = []
    written: set[str] = set()

    def note(event: str, details: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(details[0], int):
            return
        path = os.path.abspath(os.fsdecode(details[0]))
        if details[2] & (os.O_WRONLY | os.O_CREAT):
            written.add(path)
        elif _package_being_imported() in (None, package):
            read.append(path)

    sys.addaudithook(note)
    ours = {*sys.modules, name.module}
    found = find(name)
    imported = len(read)
    construct(found, name.arguments)
    # Compiled code opens files unseen, so an argument that names a file counts too.
    positional, keywords = name.arguments or ([], {})
    read += [value for value in (*positional, *keywords.values()) if isinstance(value, str)]
    data = {path for path in read.copy() if path not in written and _is_data(path, package)}
    phases = [[path for path in phase if path in data] for phase in (read[:imported], read[imported:])]
    Path(report).write_text(json.dumps([*phases, _own_modules(sys.modules.keys() - ours)]))
    os._exit(0)  # A thread that the filter started must not keep this process alive.
