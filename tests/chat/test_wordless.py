"""A turn is trained through its stop token, whatever its last part holds."""

import json

import pytest
from chat.sweep import TEMPLATES, Model, answer, record, result, thought, user, wordless

# The markers before a call's arguments are those of a turn's header.
HEADED = (
    "{% for m in messages %}<|im_start|>{{m.role}}{% if m.tool_calls %}{% set f=m.tool_calls[0].function %}"
    " to={{f.name}}<|kind|>json<|body|>{{f.arguments|tojson}}<|call|>{% else %}<|body|>{{m.content}}<|im_end|>"
    "{% endif %}{% endfor %}{{'<|im_start|>assistant' if add_generation_prompt}}"
)
SOURCES = {
    "headed": HEADED,
    "takes text": HEADED.replace("f.arguments|tojson", "f.arguments + ''"),
    "reads the name": HEADED.replace("{{f.name}}", "{{f.name if f.name == 'TOOL1' else 'other'}}"),
    "gpt-oss": TEMPLATES["gptoss"].read_text(),
}
ARGUMENTS = [{"days": 3}, {}, {"a": True, "b": None}, {"q": ""}, {"q": [[1.5], {}]}, {"q": "x", "n": -2}]


def model(folder, source):
    (folder / "chat.jinja").write_text(source)
    return Model(folder / "chat.jinja", folder)


@pytest.mark.parametrize("each_turn", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_a_call_is_trained_whatever_its_arguments(tmp_path, name, each_turn):
    endings = [[], [result(1), answer(2)], [result(1, content=""), answer(2)]]
    if (
        name == "reads the name"
    ):  # With neither a call nor a result to mark, the mask is refused as uncertain.
        endings.pop()
    cases = [(given, ending) for given in ARGUMENTS for ending in endings]
    chats = [record(user(1), wordless(given), *ending) for given, ending in cases]
    built = model(tmp_path, SOURCES[name]).build(chats, each_turn=each_turn)
    header = "functions.TOOL1<|channel|>commentary json<|message|>"
    if name != "gpt-oss":
        header = "TOOL1<|kind|>json<|body|>"
    for (given, ending), documents in zip(cases, built):
        runs = [run for document in documents for run in document.runs]
        assert runs[0] == f" to={header}{json.dumps(given)}<|call|>"
        assert len(runs) == 1 + bool(ending)


def test_an_empty_answer_after_a_thought_is_trained_through_its_stop_token(tmp_path):
    chat = record(user(1), answer(1, content="", **thought(1)))
    ((document,),) = model(tmp_path, SOURCES["gpt-oss"]).build([chat])
    assert document.runs == [
        "<|channel|>analysis<|message|>THOUGHT1 so<|end|><|start|>assistant<|channel|>final<|message|><|return|>"
    ]


def test_a_call_is_closed_by_the_next_role_though_nothing_in_it_can_be_marked(tmp_path):
    source = SOURCES["reads the name"].replace("<|call|>", "").replace("<|im_end|>", "")
    source = source.replace(
        "<|im_start|>{{m.role}}", "{{'<|assistant|>' if m.role == 'assistant' else '<|user|>'}}"
    )
    source = (
        source.replace("<|im_start|>assistant", "<|assistant|>")
        .replace("<|body|>", " ")
        .replace("<|kind|>", " ")
    )
    ((document,),) = model(tmp_path, source).build([record(user(1), wordless({}))])
    assert document.runs == [" to=TOOL1 json {}<|user|>"]


def test_a_long_chat_of_calls_with_numbers(tmp_path):
    turns = [each for n in range(150) for each in (wordless({"page": n}), result(1))]
    ((document,),) = model(tmp_path, HEADED).build([record(user(1), *turns)])
    assert document.runs == [f' to=TOOL1<|kind|>json<|body|>{{"page": {n}}}<|call|>' for n in range(150)]
