import random

import pytest
from model_templates import TEMPLATES, attempt, build, chat, make_tokenizer, untagged
from run_command import run
from sample_data import write_jsonl
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokenmill as tm

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "the", " ", "  ", "\n", "\n\n", "é", "e\u0301", "你好", "🙂", "assistant", "user\n", "7", "."]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("add", "find")]


def random_chats(tools):
    rng = random.Random(0)

    def words():
        return "".join(rng.choices(WORDS, k=rng.randrange(5)))

    for _ in range(150):
        contents = []
        for _ in range(rng.randint(1, 3)):
            contents += [words()]
            if tools and rng.random() < 0.3:
                function = {"name": "find", "arguments": {"what": words()}}
                contents += [{"content": "", "tool_calls": [{"type": "function", "function": function}]}]
                contents += [{"role": "tool", "content": words()}]
            contents += [rng.choice([words(), contents[0], {"content": words(), "reasoning_content": "so"}])]
        record = chat(*contents, system=rng.choice([None, words()]))
        yield record | {"tools": rng.choice([None, TOOLS]) if tools else None}


def test_a_real_template_gives_the_ids_of_transformers(tmp_path):
    records = list(random_chats(tools=False))
    inputs = write_jsonl(tmp_path / "chats.jsonl", records)
    assert run("build", inputs, "-o", tmp_path / "out", "--kind", "chat", "--tokenizer", SMOL).returncode == 0
    # AutoTokenizer would swap in the pre-tokenizer of GPT-2, which does not split digits as the file says.
    ours, theirs = tm.open(tmp_path / "out"), AutoTokenizer.from_pretrained(SMOL)
    tagged = theirs.chat_template.replace(
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{{'<|im_start|>' + message.role + '\n'}}{% if message.role == 'assistant' %}{% generation %}"
        "{{message.content}}<|im_end|>{% endgeneration %}{% else %}{{message.content}}<|im_end|>{% endif %}"
        "{{'\n'}}",
    )
    for number, record in enumerate(records):
        assert ours[number].tolist() == theirs.apply_chat_template(record["messages"])["input_ids"]
        expected = theirs.apply_chat_template(
            record["messages"], chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert ours.loss_mask(number).tolist() == expected["assistant_masks"], record


@pytest.mark.parametrize("family", ["llama3", "qwen", "metaspace", "llama2"])
@pytest.mark.parametrize("manner", TEMPLATES)
def test_ids_and_masks_are_those_of_transformers_with_or_without_tags(tmp_path, manner, family):
    records, template = list(random_chats(tools=manner in ("qwen", "mistral"))), TEMPLATES[manner]
    theirs = PreTrainedTokenizerFast.from_pretrained(make_tokenizer(tmp_path, family))
    theirs.chat_template = template
    expected = [
        theirs.apply_chat_template(each["messages"], tools=each["tools"], return_assistant_tokens_mask=True)
        for each in records
    ]
    for name, source in (("tags", template), ("bare", untagged(template))):
        ours = build(tmp_path / name, source, records, family=family)
        assert len(ours) == len(records)
        for number, each in enumerate(expected):
            assert ours[number].tolist() == each["input_ids"], (name, records[number])
            assert ours.loss_mask(number).tolist() == each["assistant_masks"], (name, records[number])


@pytest.mark.parametrize(
    "escape",
    [
        "{% include 'SECRET' %}",
        "{% import 'SECRET' as x %}",
        "{% extends 'SECRET' %}",
        "{{ cycler.__init__.__globals__.os.system('touch MADE') }}",
        "{{ raise_exception.__globals__['__builtins__'].open('SECRET').read() }}",
        "{{ (lipsum | attr('__globals__')).os.system('touch MADE') }}",
        "{{ '{0.__globals__[json]}'.format(raise_exception) }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**7 * 10**7 }}",
    ],
)
def test_a_template_reaches_no_file_or_command(tmp_path, escape):
    (tmp_path / "secret").write_text("swordfish")
    escape = escape.replace("SECRET", str(tmp_path / "secret")).replace("MADE", str(tmp_path / "made"))
    done = attempt(tmp_path, escape + TEMPLATES["llama"], [chat("a", "b")])
    assert done.returncode
    assert "--template" in done.stderr
    assert "swordfish" not in done.stdout + done.stderr
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("\n{% for %}", "line 2"),
        ("{{ messages | nonesuch }}", "nonesuch"),
        ("{% generation %}", "endgeneration"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ missing.field }}", "chats.jsonl"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("", "chats.jsonl"),
        ("chatml", "chats.jsonl"),
    ],
)
def test_a_bad_template_is_explained(tmp_path, template, said):
    done = attempt(tmp_path, template, [chat("a", "b")])
    assert done.returncode
    assert said in done.stderr
    assert "--template" in done.stderr


def test_variables_and_the_date_reach_the_template(tmp_path):
    template = "{{ strftime_now('%Y') }}{{ flag is false }}" + TEMPLATES["llama"]
    options = ["--template-arg", "flag=false", "--template-arg", "now=2031-02-03"]
    assert build(tmp_path, template, [chat("a", "b")], *options).text(0).startswith("2031True")
