"""The language scorer."""

import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest

from tokenmill.curate.scorers.table import parse_scorer
from tokenmill.errors import UsageError

SENTENCES = {
    "en": "The river runs past the old mill, and the children who live there swim in it every summer. ",
    "de": "Der Fluss fließt an der alten Mühle vorbei, und die Kinder schwimmen jeden Sommer darin. ",
    "ru": "Река течёт мимо старой мельницы, и дети, которые там живут, каждое лето в ней купаются. ",
    "ja": "川は古い水車小屋のそばを流れていて、そこに住む子どもたちは毎年夏に泳ぎます。",
    "zh": "这条河从老磨坊旁边流过，住在那里的孩子们每年夏天都在河里游泳。",
    "he": "הנהר זורם ליד הטחנה הישנה, והילדים שגרים שם שוחים בו בכל קיץ. ",
}
TRADITIONAL = "這條河從老磨坊旁邊流過，住在那裡的孩子們每年夏天都會在河裡游泳。"


def scored(*texts, name="language"):
    block = SimpleNamespace(said=pa.array(["sliced off", *texts], pa.large_string())[1:])
    return parse_scorer(f"{name}=language").make()(block).to_pydict()


@pytest.mark.parametrize("times", [1, 20, 2000])
def test_languages_get_their_iso_codes(times):
    found = scored(*(text * times for text in [*SENTENCES.values(), TRADITIONAL]), name="tongue")
    assert list(found) == ["tongue", "tongue_score"]
    assert found["tongue"] == [*SENTENCES, "zh"]
    assert all(0.9 < score <= 1 for score in found["tongue_score"])


def test_a_text_in_no_language_is_undetermined():
    assert scored("", " \n", "12 + 34", "\0\1", "🙂", "ᚠᚢᚦᚨᚱᚲ" * 9) == {
        "language": ["und"] * 6,
        "language_score": [0.0] * 6,
    }


def test_no_character_is_refused():
    every = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    assert len(scored(*(every[at : at + 190] for at in range(0, len(every), 190)))["language"]) > 5000
    assert scored(SENTENCES["ru"].replace(" ", "\0\x85\uffff"))["language"] == ["ru"]


def test_a_mixed_text_gets_its_main_language_and_that_share():
    found = scored(SENTENCES["en"] * 100 + SENTENCES["de"] * 200)
    assert found == {"language": ["de"], "language_score": [pytest.approx(2 / 3, abs=0.1)]}


def test_without_the_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycld2", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[score\]'"):
        parse_scorer("language").make().settings()
