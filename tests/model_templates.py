"""Chat templates in the manner of well-known models, and building with them."""

import json
import re

import tiny_tokenizers
from run_command import run
from sample_data import write_jsonl
from tokenizers import Tokenizer

import tokenmill as tm

TEMPLATES = {
    "llama": """{{ bos_token }}{% for m in messages %}
{{- '<|head|>' + m.role + '<|body|>\\n\\n' }}{% if m.role == 'assistant' %}
{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}
{% else %}{{ m.content | trim }}<|eot|>{% endif %}
{% endfor %}{% if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}""",
    "qwen": """{% if tools %}{{ '<|head|>system\\n' + tools | tojson + '<|eot|>\\n' }}{% endif %}
{% set ns = namespace(asked=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{% set words = m.content.split('</think>')[-1].lstrip('\\n') if '</think>' in m.content else m.content %}
{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
{% set thought = m.reasoning_content or inline %}
{{- '<|head|>assistant\\n' }}{% generation %}
{% if loop.index0 > ns.asked and (loop.last or thought) %}
{{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' + words.lstrip('\\n') -}}
{% else %}{{ words }}{% endif %}
{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|eot|>{% endgeneration %}{{ '\\n' -}}
{% elif m.role == 'tool' %}{{ '<|head|>user\\n<tool_response>' + m.content + '</tool_response><|eot|>\\n' -}}
{% else %}{{ '<|head|>' + m.role + '\\n' + m.content + '<|eot|>\\n' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|head|>assistant\\n' -}}
{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}""",
    "mistral": """{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}
{% for m in messages %}
{% if m.role == 'user' %}
{% if tools and m is sameas asked[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}
[INST] {% if m is sameas asked[-1] and messages[0].role == 'system' %}
{{- messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}[/INST]
{%- elif m.tool_calls %}
{% generation %}[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson + eos_token -}}
{% endgeneration %}
{% elif m.role == 'assistant' %}{% generation %} {{ m.content | trim + eos_token }}{% endgeneration %}
{% elif m.role == 'tool' %}[RESULTS]{{ m.content }}[/RESULTS]{% endif %}
{% endfor %}""",
    "gemma": """{{ bos_token }}{% set system = messages[0].role == 'system' %}
{% for m in messages[system | int:] %}
{% if m.role == 'assistant' %}
{{- '<|head|>model\\n' }}{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}
{% else %}
{{- '<|head|>user\\n' + (messages[0].content + '\\n\\n' if system and loop.first else '') -}}
{{ m.content | trim }}<|eot|>{% endif %}{{ '\\n' -}}
{% endfor %}{% if add_generation_prompt %}{{ '<|head|>model\\n' }}{% endif %}""",
}


def untagged(template):
    """Comments trim the white space around them as the tags did."""
    return re.sub(r"{% (end)?generation %}", "{# #}", template)


def chat(*contents, system=None):
    """Turns of the user and the assistant in alternation. A dict gives other fields."""
    turns = [
        {"role": ("user", "assistant")[n % 2], **(each if isinstance(each, dict) else {"content": each})}
        for n, each in enumerate(contents)
    ]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def make_tokenizer(folder, family="qwen"):
    path = str(tiny_tokenizers.train(family, folder / "tokenizer") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(["<|head|>", "<|body|>", "<|eot|>", "[INST]", "[/INST]", "[CALLS]"])
    tokenizer.save(path)
    names = {
        "bos_token": tiny_tokenizers.BOS,
        "eos_token": tiny_tokenizers.EOS,
        "pad_token": tiny_tokenizers.EOS,
    }
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(names))
    return folder / "tokenizer"


def attempt(folder, template, records, *options, family="qwen"):
    tokenizer = make_tokenizer(folder, family)
    (folder / "chat.jinja").write_text(template)
    inputs = write_jsonl(folder / "chats.jsonl", records)
    chosen = ["--kind", "chat", "--tokenizer", tokenizer, "--template", folder / "chat.jinja"]
    return run("build", inputs, "-o", folder / "out", "--overwrite", *chosen, *options)


def build(folder, *arguments, **keywords):
    done = attempt(folder, *arguments, **keywords)
    assert done.returncode == 0, done.stderr
    return tm.open(folder / "out")
