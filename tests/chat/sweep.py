"""Real chat templates, built over many shapes of chat and compared with `apply_chat_template`.

`PYTHONPATH=tests python tests/chat/sweep.py` prints the manual's table. Given files, it checks those templates.
"""

import copy
import importlib.util
import json
import logging
import re
import sys
import tempfile
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from huggingface_hub import hf_hub_download
from run_command import run
from sample_data import write_jsonl
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

import tokenmill as tm

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# More templates are swept if a folder of them lies beside the repository.
MORE = Path(__file__).parents[3] / "shared/templates"
TEMPLATES = {path.stem: path for folder in (TRL, MORE) for path in sorted(folder.glob("*.jinja"))}

# Loading the whole vocabulary would be most of each build's time, so only its commonest tokens are kept.
VOCABULARY = 2500
CONTROL = re.compile(
    r"<\|[^\s<>'\"{}]+?\|>|<\|\"\|>|<｜[^｜\s]+｜>|<\|[a-z_]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|</s>"
    r"|<(?:start|end)_of_\w+>|<SPECIAL_\d+>|</?(?:assistant|user|system)>"
)
ADDED = re.compile("</?think>|</?tool_call>")
# The tokens at which these models' generation stops.
NEXT_ROLES = ("<|user|>", "<|observation|>")
STOPS = (
    *NEXT_ROLES,
    *("<EOS>", "</s>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|eot|>", "<|eom|>", "<end_of_turn>", "<turn|>"),
    *("<|tool_response>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
    *("</assistant>", "<|content_model_end_sampling|>", "<SPECIAL_12>"),
)

# A planted word says whose it is: the user's, the system's, a result, a tool, or the assistant's own.
PLANTED = re.compile(r"(?:USER|SYSTEM|RESULT|TOOL|ANSWER|THOUGHT|BESIDE|ARGUMENT|8642)\d")
NUMBER = 86421  # It is planted in arguments that have no text.
OWN = ("ANSWER", "THOUGHT", "BESIDE", "ARGUMENT", "8642")
COUNTED_AS = {
    "USER": {"user"},
    "SYSTEM": {"system"},
    "RESULT": {"tool_results"},
    "TOOL": {"tools"},
    "ANSWER": {"answer"},
    "THOUGHT": {"reasoning"},
    "BESIDE": {"words_beside_call"},
    "ARGUMENT": {"tool_calls", "arguments"},
    "8642": {"tool_calls", "arguments"},
}


def user(n):
    return {"role": "user", "content": f"USER{n} asks"}


def answer(n, **more):
    return {"role": "assistant", "content": f"ANSWER{n} it is.", **more}


def inline(n):
    return answer(n, content=f"<think>\nTHOUGHT{n} so\n</think>\n\nANSWER{n} it is.")


def call(*numbers, form=dict, **more):
    functions = {n: {"name": "TOOL1", "arguments": form({"city": f"ARGUMENT{n}"})} for n in numbers}
    calls = [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def wordless(*arguments, **more):
    """Calls with these arguments, in which there is no text to plant a word."""
    message = call(*range(1, len(arguments) + 1), **more)
    for each, given in zip(message["tool_calls"], arguments):
        each["function"]["arguments"] = given
    return message


def result(n, **more):
    return {"role": "tool", "tool_call_id": f"call0000{n}", "name": "TOOL1", "content": f"RESULT{n}", **more}


def record(*messages):
    properties = {"city": {"type": "string", "description": "Where"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tool = {
        "type": "function",
        "function": {"name": "TOOL1", "description": "Look", "parameters": parameters},
    }
    calls = any("tool_calls" in message for message in messages)
    return {"messages": list(messages), "tools": [tool] if calls else None}


def thought(n):
    return {"reasoning_content": f"THOUGHT{n} so"}


SHAPES = {
    "turns": record(user(1), answer(1), user(2), answer(2)),
    "system": record({"role": "system", "content": "SYSTEM1 rules"}, user(1), answer(1)),
    "call": record(user(1), call(1), result(1), answer(2), user(2), answer(3)),
    "parallel": record(user(1), call(1, 2), result(1), result(2), answer(3)),
    "think and call": record(user(1), call(1, **thought(1)), result(1), answer(2, **thought(2))),
    "inline": record(user(1), inline(1), user(2), inline(2)),
    "field": record(user(1), answer(1, **thought(1)), user(2), answer(2, **thought(2))),
    "beside": record(user(1), call(1, content="BESIDE1 now."), result(1), answer(2)),
    "last call": record(user(1), call(1)),
    "text arguments": record(user(1), call(1, form=json.dumps), result(1), answer(2)),
    "structured": record(user(1), call(1), result(1, content={"sky": "RESULT1", "heat": 7}), answer(2)),
    "number": record(user(1), wordless({"days": NUMBER}), result(1), answer(2)),
    "truth value": record(user(1), wordless({"hot": True, "wind": None}), result(1), answer(2)),
    "no arguments": record(user(1), wordless({}), result(1), answer(2)),
    "last call, no arguments": record(user(1), wordless({})),
    "parallel, number last": record(
        user(1), wordless({"city": "ARGUMENT1"}, {"days": [NUMBER]}), result(1), result(2), answer(3)
    ),
    "number as text": record(user(1), wordless(json.dumps({"days": NUMBER})), result(1), answer(2)),
    "thought alone": record(user(1), answer(1, content="", **thought(1))),
}
UNPLANTED = ("truth value", "no arguments", "last call, no arguments")  # Only a name shows their calls.
AS_OBJECTS = {
    "text arguments": record(user(1), call(1), result(1), answer(2)),
    "number as text": SHAPES["number"],
}


class Document(NamedTuple):
    ids: list[int]
    mask: list[bool]
    text: str
    runs: list[str]  # The text of each run of trained tokens.
    counted: set[str]  # The kinds of what the template left out.


@cache
def _vocabulary():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    whole = json.loads(Path(path).read_bytes())
    model = whole["model"]
    del model["merges"][VOCABULARY - len(model["vocab"]) :]  # Each of the last merges makes one token.
    model["vocab"] = {token: n for token, n in model["vocab"].items() if n < VOCABULARY}
    return json.dumps(whole | {"added_tokens": whole["added_tokens"][:3]})


class Model:
    """One template, with SmolLM2's vocabulary and the template's own control tokens."""

    def __init__(self, template, folder):
        self.template, self.folder, self.source = template, folder, template.read_text()
        self.tokenizer = Tokenizer.from_str(_vocabulary())
        self.tokenizer.add_special_tokens(sorted({"<BOS>", "<EOS>", *CONTROL.findall(self.source)}))
        self.tokenizer.add_tokens(sorted(set(ADDED.findall(self.source))))
        names = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
        (folder / "tokenizer").mkdir(parents=True)
        self.tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
        (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(names))
        self._theirs = PreTrainedTokenizerFast(tokenizer_object=self.tokenizer, **names)
        self._theirs.chat_template = self.source
        self.has_tags = bool(re.search(r"{%-?\s*generation\s*-?%}", self.source))

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def reference(self, record, **options):
        """What `transformers` makes of a record, on our date, or None if the template refuses it."""
        messages, tools = copy.deepcopy((record["messages"], record["tools"]))
        today = mock.Mock(now=lambda: datetime(2025, 1, 1))
        with mock.patch("transformers.utils.chat_template_utils.datetime", today), suppress(Exception):
            return self._theirs.apply_chat_template(messages, tools=tools, **options)
        return None

    def dataset(self, records, kind="chat", **options):
        inputs = write_jsonl(self.folder / "chats.jsonl", records)
        options |= {"tokenizer": str(self.folder / "tokenizer"), "template": self.template, "kind": kind}
        return tm.build(
            inputs, self.folder / "out", max_bad=len(records), overwrite=True, workers=1, **options
        )

    def document(self, ids, mask, counted=()):
        runs = groupby(zip(ids, mask), lambda pair: pair[1])
        texts = [self.decode([token for token, _ in run]) for trained, run in runs if trained]
        return Document(ids, mask, self.decode(ids), texts, set(counted))

    def build(self, records, **options):
        """For each record, its documents. A refused record has none."""
        dataset, documents = self.dataset(records, **options), [[] for _ in records]
        counted = [set() for _ in records]
        for kind in dataset.records.repaired:
            listing = run("inspect", self.folder / "out", "--repaired", kind).stdout
            for line in re.findall(r"chats\.jsonl:(\d+)", listing):
                counted[int(line) - 1].add(kind.removesuffix("_not_rendered"))
        for number in range(len(dataset)):
            line = int(str(dataset.origin(number)).rpartition(":")[2]) - 1
            ids, mask = dataset[number].tolist(), dataset.loss_mask(number).astype(bool).tolist()
            documents[line].append(self.document(ids, mask, counted[line]))
        return documents


def planted(value):
    return set(PLANTED.findall(value if isinstance(value, str) else json.dumps(value)))


def own_words(text):
    """The assistant's planted words, as often as they occur."""
    return [word for word in PLANTED.findall(text) if word.startswith(OWN)]


def wrongly_trained(document, wanted=None):
    """The planted words that should be trained and are not, or the reverse. A tool's name may be either."""
    trained = [word for run in document.runs for word in PLANTED.findall(run) if word != "TOOL1"]
    expected = [word for word in own_words(document.text) if wanted is None or word in wanted]
    return trained != expected and f"trains {trained} and not {expected}"


def same_ids(model, ours, theirs):
    """Where only the next role's marker ends a turn, we add one after the last."""
    return ours[: len(theirs)] == theirs and model.decode(ours[len(theirs) :]) in ("", *NEXT_ROLES)


def faults(model, shape, document):
    """Each way in which a built chat falls short. `document` is None if the build refused it."""
    record = SHAPES[shape]
    theirs = model.reference(record)
    their_text = model.decode(theirs["input_ids"]) if theirs else ""
    is_whole = planted(record) <= planted(their_text)
    if document is None:
        if theirs and planted(their_text):
            yield "refused"
        return
    # A template that would quote arguments that are text a second time is given them as an object.
    choices = [theirs, model.reference(AS_OBJECTS[shape])] if shape in AS_OBJECTS else [theirs]
    if is_whole and not any(each and same_ids(model, document.ids, each["input_ids"]) for each in choices):
        yield "other ids"
    if model.has_tags and theirs and document.ids == theirs["input_ids"]:
        tagged = model.reference(record, return_assistant_tokens_mask=True)
        if document.mask != tagged["assistant_masks"]:
            yield "other mask"
    if wrongly_trained(document):
        yield "other words trained"
    if not all(run.rstrip("\n" * model.has_tags).endswith(STOPS) for run in document.runs):
        yield "no stop token"
    missing = {word[:-1] for word in planted(record) - planted(document.text)}
    if uncounted := sorted(word for word in missing if not COUNTED_AS[word] & document.counted):
        yield f"does not count {uncounted}"
    # A tool's name can be shown in a call while the list of tools is not.
    founded = {"tools"}.union(*map(COUNTED_AS.get, missing))
    if shape in UNPLANTED and "TOOL1" not in "".join(document.runs):
        founded.add("tool_calls")
    if unfounded := document.counted - founded:
        yield f"counts {sorted(unfounded)}"


def _trained_places(model, ids, mask):
    """Which characters are trained, but for the newlines that end a run."""
    places, at = set(), 0
    for trained, tokens in groupby(zip(ids, mask), lambda pair: pair[1]):
        text = model.decode([token for token, _ in tokens])
        places.update(range(at, at + len(text.rstrip("\n")) * trained))
        at += len(text)
    return places


def mask_difference(model, twin, shape, document):
    """The text that only we train, and that only the twin's tags do. None if the twin renders another text."""
    theirs = twin.reference(SHAPES[shape], return_assistant_tokens_mask=True)
    if not theirs or twin.decode(theirs["input_ids"]) != document.text:
        return None
    ours = _trained_places(model, document.ids, document.mask)
    tagged = _trained_places(twin, theirs["input_ids"], theirs["assistant_masks"])
    return tuple("".join(document.text[at] for at in sorted(only)) for only in (ours - tagged, tagged - ours))


class Swept(NamedTuple):
    documents: dict[str, Document | None]  # By shape, as are the others.
    faults: dict[str, list[str]]
    differences: dict[str, tuple[str, str]]  # From the training variant, wherever its text is the same.


@cache
def sweep(template):
    with tempfile.TemporaryDirectory() as folder:
        model = Model(template, Path(folder, "model"))
        built = model.build(list(SHAPES.values()))
        documents = {shape: own[0] if own else None for shape, own in zip(SHAPES, built)}
        found = {shape: list(faults(model, shape, document)) for shape, document in documents.items()}
        differences = {}
        if (variant := template.with_stem(f"{template.stem}_training")).exists():
            twin = Model(variant, Path(folder, "twin"))
            for shape, document in documents.items():
                if document and (difference := mask_difference(model, twin, shape, document)):
                    differences[shape] = difference
    return Swept(documents, {shape: own for shape, own in found.items() if own}, differences)


FAMILIES = {
    "Cohere Command": "cohere2",
    "DeepSeek R1 Distill": "deepseek_r1_distill",
    "DeepSeek V3": "deepseekv3",
    "DeepSeek V4.1": "deepseekv4_1_flash",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "GLM-4.5": "glm4moe",
    "GLM-5": "glm5",
    "gpt-oss": "gptoss",
    "LFM2": "lfm2",
    "Llama 3": "llama3",
    "Llama 3.1": "llama3_1",
    "Mistral": "mistral",
    "Mistral Medium 3.5": "mistral_medium_3_5",
    "Nemotron 3": "nemotron_3_nano",
    "OLMo 3 Instruct": "olmo3_instruct",
    "OLMo 3 Think": "olmo3_think",
    "Phi-3": "phi3",
    "Phi-4": "phi4",
    "Qwen2.5": "qwen2_5",
    "Qwen3": "qwen3",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.6": "qwen3_6",
    "SmolLM2": "smollm2",
}
# Each column's shape of chat, and the words that it is about.
COLUMNS = {
    "System message": ("system", {"SYSTEM1"}),
    "Call and result": ("call", {"ARGUMENT1", "RESULT1"}),
    "Parallel calls": ("parallel", {"ARGUMENT1", "ARGUMENT2"}),
    "Words beside a call": ("beside", {"BESIDE1"}),
    "Thoughts in a field": ("field", {"THOUGHT1", "THOUGHT2"}),
    "Inline thoughts": ("inline", {"THOUGHT1", "THOUGHT2"}),
}


def _cell(document, words):
    if document is None:
        return "refused"
    shown = words & planted(document.text)
    return "yes" if shown == words else "last" if shown == {"THOUGHT2"} else "part" if shown else "no"


def table():
    rows = [["Family", *COLUMNS, "Stop token"], ["---"] * (len(COLUMNS) + 2)]
    for family, name in FAMILIES.items():
        documents = sweep(TEMPLATES[name]).documents
        cells = [_cell(documents[shape], words) for shape, words in COLUMNS.values()]
        stop = next(stop for stop in STOPS if documents["turns"].runs[-1].endswith(stop))
        rows.append([family, *cells, "EOS" if stop == "<EOS>" else f"`{stop}`".replace("|", r"\|")])
    return "".join(f"|{'|'.join(row)}|\n" if row[0] == "---" else f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    # Starting a process for each build would take most of the time.
    with mock.patch(
        "tokenmill.pipeline.executors.process.call", lambda function, *arguments: function(*arguments)
    ):
        for path in sys.argv[1:]:
            print(path, sweep(Path(path)).faults or "is right")
        if not sys.argv[1:]:
            print(table(), end="")
