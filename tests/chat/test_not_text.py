"""Answers that look like messages, and chats that hold more than text."""

import json

import pytest
from byte_chats import build, chats, shown, turns
from chat.test_records import command, every_file, write

HI, BYE = ({"role": "assistant", "content": words} for words in ("Hi", "Bye"))
LOOKALIKES = [HI, [HI], turns("x", "y"), {"from": "gpt", "value": "Hi"}]
PLAIN = {"messages": turns("q", "a")}
PICTURE = {"type": "image_url", "image_url": {"url": "cat.png"}}


@every_file
@pytest.mark.parametrize("text", [json.dumps(each) for each in LOOKALIKES])
def test_an_answer_that_is_json_stays_the_answer(tmp_path, suffix, text):
    path = write(tmp_path, suffix, {"prompt": "q", "completion": text})
    assert chats(build(tmp_path, path)) == [f"Uq.A[{text}.]"]


def test_json_stays_text_in_every_other_place(tmp_path):
    text = json.dumps(HI)
    records = [
        {"prompt": turns("q"), "completion": text},
        {"instruction": "q", "output": "a", "history": [["h", text]]},
        {"prompt": text, "completion": "a"},
        {"system": text, **PLAIN},
    ]
    expected = [f"Uq.A[{text}.]", f"Uh.A[{text}.]Uq.A[a.]", f"U{text}.A[a.]", f"S{text}.Uq.A[a.]"]
    assert chats(build(tmp_path, records)) == expected


@pytest.mark.parametrize("sides", [(HI, BYE), ([HI], [BYE]), (turns("x", "y"), turns("x", "z"))])
def test_the_answers_of_a_pair_stay_json(tmp_path, sides):
    chosen, rejected = map(json.dumps, sides)
    pair = build(tmp_path, [{"prompt": "q", "chosen": chosen, "rejected": rejected}], "preference").pair(0)
    assert [shown(*side) for side in pair] == [f"Uq.A[{chosen}.]", f"Uq.A[{rejected}.]"]


def test_whole_chats_in_json_are_a_pair(tmp_path):
    path = write(tmp_path, "csv", {"chosen": turns("q", "a"), "rejected": turns("q", "b")})
    assert [shown(*side) for side in build(tmp_path, path, "preference").pair(0)] == ["Uq.A[a.]", "Uq.A[b.]"]


WITH_MEDIA = [
    PLAIN | {"images": ["cat.png"]},
    PLAIN | {"images": [], "Videos": ["cat.mp4"]},
    {"instruction": "q", "output": "a", "audio": {"path": "cat.wav"}},
    {"messages": [{"role": "user", "content": "q", "images": ["cat.png"]}, HI]},
    {"messages": turns([{"text": "q", "image": "cat.png"}], "a")},
    {"messages": [*turns("q", "a"), {"role": "tool", "content": [PICTURE]}, HI]},
    {"prompt": json.dumps(turns([PICTURE])), "completion": "a"},
]


@pytest.mark.parametrize("record", WITH_MEDIA)
def test_a_chat_with_media_is_a_bad_record(tmp_path, record):
    done = command(tmp_path, [PLAIN, record], "--kind", "chat")
    assert done.returncode and "line 2" in done.stderr and "only text" in done.stderr
    dataset = build(tmp_path / "again", [PLAIN, record], max_bad=1)
    assert (len(dataset), dataset.summary()["records"]["dropped"]) == (1, {"not_text": 1})


def test_a_list_of_images_is_not_taken_for_the_records(tmp_path):
    done = command(tmp_path, [PLAIN | {"images": ["cat.png"]}], "--kind", "chat")
    assert "media in `images`" in done.stderr and "--records-key" not in done.stderr


def test_a_pair_with_media_is_a_bad_record(tmp_path):
    record = {"prompt": "q", "chosen": "a", "rejected": "b", "image": "cat.png"}
    done = command(tmp_path, [record], "--kind", "preference")
    assert done.returncode and "media in `image`" in done.stderr


@every_file
def test_an_empty_list_is_no_media(tmp_path, suffix):
    path = write(tmp_path, suffix, PLAIN | {"images": [], "video": None, "audio": ""})
    assert chats(build(tmp_path, path)) == ["Uq.A[a.]"]


def test_map_says_which_field_has_media(tmp_path):
    assert chats(build(tmp_path / "a", [PLAIN | {"image": "debian"}], map={"media": ""})) == ["Uq.A[a.]"]
    assert chats(build(tmp_path / "b", [{"image": "q", "output": "a"}], map={"prompt": "image"})) == [
        "Uq.A[a.]"
    ]
    records = [PLAIN, PLAIN | {"scan": {"file": "x.png"}}]
    assert len(build(tmp_path / "c", records, map={"media": "scan.file"}, max_bad=1)) == 1
