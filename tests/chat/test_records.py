import csv
import json
import os
import pty
import subprocess
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from byte_chats import TEMPLATE, build, chats, shown, template, turns
from pyarrow.json import read_json
from run_command import COMMAND, run
from sample_data import write_jsonl

import tokenmill as tm

SHAREGPT = {"role": "from", "content": "value", "roles": ("human", "gpt")}
ANSWER, OTHER = turns("q", "a")[1:], turns("q", "b")[1:]
CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = 'Uq.A[{"name": "f", "arguments": {"x": 1}}.]Tr.A[a.]'
CHATS = [
    ({"messages": turns("q", "a", "r", "b")}, "Uq.A[a.]Ur.A[b.]"),
    ({"messages": turns(*([{"type": "text", "text": t}] * 2 for t in "qa"))}, "Uqq.A[aa.]"),
    ({"messages": [*turns("q"), ANSWER[0] | {"weight": 0}, *turns("r", "b")]}, "Uq.Aa.Ur.A[b.]"),
    ({"conversations": turns("q", "a", **SHAREGPT), "system": "s"}, "Ss.Uq.A[a.]"),
    ({"instruction": "q", "input": "", "output": "a"}, "Uq.A[a.]"),
    (
        {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "g"]]},
        "Ss.Uh.A[g.]Uq\ni.A[a.]",
    ),
    ({"Prompt": "q", "Completion": "a"}, "Uq.A[a.]"),
    ({"prompt": "q", "completion": '{"role": "cook", "text": 1}'}, 'Uq.A[{"role": "cook", "text": 1}.]'),
    ({"prompt": turns("h", "g", "q"), "completion": ANSWER}, "Uh.Ag.Uq.A[a.]"),
    ({"prompt": "q", "completion": "a", "messages": ""}, "Uq.A[a.]"),
    (
        {
            "messages": [
                *turns("q"),
                {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"x": 1}'}}]},
                {"role": "tool", "content": "r"},
                *ANSWER,
            ]
        },
        CALLED,
    ),
    (
        {
            "conversations": [
                {"from": who, "value": said}
                for who, said in zip(
                    ["human", "function_call", "observation", "gpt"], ["q", json.dumps(CALL), "r", "a"]
                )
            ]
        },
        CALLED,
    ),
]
PAIRS = [
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"question": "q", "response_chosen": "a", "response_rejected": "b"},
    {"prompt": turns("q"), "chosen": ANSWER, "rejected": OTHER},
    {"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")},
    {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
    {
        "conversations": turns("q", **SHAREGPT),
        "chosen": {"from": "gpt", "value": "a"},
        "rejected": {"from": "gpt", "value": "b"},
    },
]
every_file = pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])


def write(folder, suffix, record):
    path = folder / f"in.{suffix}"
    if suffix == "parquet":
        # Read as JSON, since an older `from_pylist` sorts a record's keys.
        pq.write_table(read_json(write_jsonl(folder / "row.jsonl", [record])), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
            csv.writer(file).writerows([record, cells])
    else:
        write_jsonl(path, [record])
    return path


def command(folder, records, *options, source=TEMPLATE):
    given = ["--template", template(folder, source)] if source else []
    path = write_jsonl(folder / "in.jsonl", records)
    return run("build", path, "-o", folder / "out", "--tokenizer", "bytes", "--workers", 1, *given, *options)


@every_file
@pytest.mark.parametrize(("record", "expected"), CHATS)
def test_spellings_of_a_chat(tmp_path, suffix, record, expected):
    assert chats(build(tmp_path, write(tmp_path, suffix, record))) == [expected]


@every_file
@pytest.mark.parametrize("record", PAIRS)
def test_spellings_of_a_pair(tmp_path, suffix, record):
    pair = build(tmp_path, write(tmp_path, suffix, record), "preference").pair(0)
    assert [shown(*side) for side in pair] == ["Uq.A[a.]", "Uq.A[b.]"]


@every_file
def test_map_names_fields_and_roles(tmp_path, suffix):
    record = {"dialog": turns("q", "a", role="who", content="said", roles=("client", "agent"))}
    names = {"messages": "dialog", "role": "who", "content": "said", "user": "client", "assistant": "agent"}
    assert chats(build(tmp_path, write(tmp_path, suffix, record), map=names)) == ["Uq.A[a.]"]


def test_map_reaches_nested_fields_and_a_null_parent_is_an_empty_record(tmp_path):
    records = [{"prompt": "q", "reply": {"text": "a"}}, {"prompt": "r", "reply": None}]
    dataset = build(tmp_path, write_jsonl(tmp_path / "in.jsonl", records), map={"completion": "reply.text"})
    assert chats(dataset) == ["Uq.A[a.]"]
    assert dataset.summary()["records"]["dropped"] == {"empty": 1}


@pytest.mark.parametrize("format", ["megatron", "npy", "parquet"])
def test_masks_survive_convert(tmp_path, format):
    data = build(tmp_path, [{"messages": turns("q" * n, f"a{n}")} for n in range(1, 30)])
    out, back = tmp_path / "converted", tmp_path / "back"
    assert not run("convert", data.path, "-o", out, "--format", format, "--shard-tokens", 200).returncode
    assert not run("convert", out, "-o", back, "--shuffle").returncode
    assert chats(tm.open(out)) == chats(data) != chats(tm.open(back))
    assert sorted(chats(tm.open(back))) == sorted(chats(data))
    mask = np.concatenate([data.loss_mask(n) for n in range(len(data))])
    if format == "parquet":
        rows = [row for path in sorted(out.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]
        ids, labels = (np.concatenate([row[key] for row in rows]) for key in ("input_ids", "labels"))
        assert np.array_equal(labels, np.where(mask, ids, -100))


def test_pairs_stay_together(tmp_path):
    records = [{"prompt": f"q{n}", "chosen": "a" * n, "rejected": f"b{n}"} for n in range(1, 60)]
    data = build(tmp_path, records * 2, "preference", dedup=True, shuffle=True, sample=0.8, val=0.2)
    out = tmp_path / "converted"
    assert not run("convert", data.path, "-o", out, "--shuffle", "--format", "parquet").returncode
    mix, seen = tm.Mix(out, 80), set()
    for position, sample in enumerate(mix.view("hf")):
        sides = [
            shown(sample[f"{side}_input_ids"], sample[f"{side}_labels"] != -100).rstrip(".")
            for side in ("chosen", "rejected")
        ]
        seen.add(n := int(sides[0][2:].split(".")[0]))
        assert sides == [f"Uq{n}.A[{'a' * n}.]", f"Uq{n}.A[b{n}.]"]
        assert {span.record for span in mix.trace(position)} == {n}
    assert 20 < len(seen) == len(mix) == len(data) < 59


def test_trained_tokens_are_marked(tmp_path):
    records = [{"messages": turns("question", "answer")}]
    assert "question" in (preview := command(tmp_path, records, "--kind", "chat", "--dry-run").stdout)
    assert "A[[answer" in preview
    assert "trained" in command(tmp_path, records, "--kind", "chat").stdout.lower()
    arguments = ["inspect", str(tmp_path / "out"), "--doc", "0"]
    assert "A[[answer" in run(*arguments).stdout
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*COMMAND, *arguments], stdout=theirs, env=environment, check=True)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while more := terminal.read(4096):
            screen += more
    assert b"question" in screen and b"A\x1b[" in screen and b"[[" not in screen


RAISES = "{% if messages[0].content == 'bad' %}{{ raise_exception('Not so') }}{% endif %}" + TEMPLATE


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": turns("q", "a", roles=("user", "robot"))}, ["robot", "--map"]),
        ({"messages": turns("q", None)}, ["no content", "--map"]),
        ({"prompt": "q"}, ["no answer", "--map"]),
        ({"messages": turns("bad", "a")}, ["Not so", "--template"]),
        (PAIRS[0], ["--kind preference"]),
    ],
)
def test_a_bad_record_is_named_with_the_option(tmp_path, record, words):
    records = [{"messages": turns("q", "a")}, record]
    done = command(tmp_path, records, "--kind", "chat", source=RAISES)
    assert done.returncode and all(word in done.stderr for word in ["in.jsonl, line 2", *words]), done.stderr
    assert len(build(tmp_path / "again", records, source=RAISES, max_bad=1)) == 1


@pytest.mark.parametrize(
    ("record", "options", "words"),
    [
        (CHATS[0][0], ["--kind", "chat"], ["no chat template", "--template"]),
        (CHATS[0][0], [], ["in.jsonl, line 1", "--kind chat"]),
        (CHATS[3][0], [], ["in.jsonl, line 1", "--kind chat"]),
        (CHATS[4][0], [], ["in.jsonl, line 1", "--kind chat"]),
        (CHATS[0][0], ["--text-key", "messages"], ["in.jsonl, line 1", "--kind chat"]),
        (PAIRS[0], [], ["in.jsonl, line 1", "--kind preference"]),
    ],
)
def test_a_missing_option_is_named(tmp_path, record, options, words):
    done = command(tmp_path, [record], *options, source=None)
    assert done.returncode and all(word in done.stderr for word in words), done.stderr


def test_a_chat_with_no_answer_is_counted_and_only_those_are_an_error(tmp_path):
    unanswered = {"messages": turns("q")}
    done = command(tmp_path, [unanswered, CHATS[0][0]], "--kind", "chat", "--json")
    assert '"nothing_to_learn": 1' in done.stdout
    done = command(tmp_path / "none", [unanswered], "--kind", "chat")
    assert done.returncode and "learn" in done.stderr
