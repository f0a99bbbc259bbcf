"""Where tokenmill keeps its own files, relative to an output folder."""

MANIFEST = "tokenmill.json"
# Everything else is in a hidden folder, out of reach of any trainer's glob.
INPUTS = ".tokenmill/inputs.json"
TOKENIZER = ".tokenmill/tokenizer"
REJECTED = ".tokenmill/rejected.jsonl"
DOCUMENTS = ".tokenmill/documents"
NOTES = f"{DOCUMENTS}/notes"  # The records that were filtered out or repaired.
LEFT_OUT = f"{DOCUMENTS}/left_out.json"  # The files among the inputs that were not read.
BUILT = ".tokenmill/built.json"
PUBLISHED = ".tokenmill/published"  # An empty file that marks a finished result which has no manifest.
LEASES = ".tokenmill/lease"
# Unfinished work. All of it is removed once the result is published.
WORK = ".tokenmill/work"
PENDING = f"{WORK}/plan.json"
RUN_OPTIONS = f"{WORK}/run.json"
STAGED = f"{WORK}/staged"
RECEIPTS = f"{WORK}/receipts"
JOURNAL = f"{WORK}/journal.json"
WORK_TOKENIZER = f"{WORK}/tokenizer"
WORK_LEFT_OUT = f"{WORK}/left_out.json"


def curation_folder(command: str) -> str:
    """A command that adds columns to a dataset works in a folder of its own, so that it never meets a build's work."""
    return f".tokenmill/{command}"
