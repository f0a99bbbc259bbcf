"""A template that would run for hours, or fill the memory, is stopped."""

from concurrent.futures import ThreadPoolExecutor

import byte_chats
import pytest

from tokenmill.chat import template
from tokenmill.chat.messages import BadChat, Chat
from tokenmill.chat.template import Template
from tokenmill.errors import TokenmillError

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.05)
    monkeypatch.setattr(template, "_LONGEST_TEXT", 1 << 20)


@pytest.mark.parametrize(
    "source",
    [
        LOOPS,
        "{% set s = 'x' * 99999 %}{% for a in s if s | list | sort | length < 0 %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_endless_work_is_stopped_in_any_thread(source):
    with ThreadPoolExecutor(1) as thread, pytest.raises(TokenmillError, match="template was stopped"):
        thread.submit(Template(source, {}).render, Chat([], [])).result()


@pytest.mark.parametrize(
    "source",
    [
        "{{ 9 ** 99999999 }}",
        "{{ 'x' * 99999999 }}",
        "{{ 'x'.ljust(99999999) }}",
        "{{ 'x' | center(99999999) }}",
        "{{ '%99999999d' % 1 }}",
        "{{ '{:>99999999}'.format(1) }}",
        "{{ ('x' * 9999) | replace('x', 'y' * 9999) }}",
        "{{ range(9999) | join('y' * 9999) }}",
        "{{ 1.5 | round(99999999, 'ceil') }}",
        "{% set n = namespace(s='x') %}{% for i in range(24) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set s = 'x' * 9999 %}{% for i in range(999) %}{{ s }}{% endfor %}",
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(source):
    with pytest.raises(BadChat, match="may not"):
        Template(source, {}).render(Chat([], []))


def test_the_same_operations_work_at_ordinary_sizes():
    source = "{{ 'x'.ljust(2) }}{{ '%02d' % 1 }}{{ 7 % 2 }}{{ [1, 2] | join('-') | replace('-', '+') }}"
    assert Template(source + "{{ '{:>2}'.format(3) }}", {}).render(Chat([], [])) == "x 0111+2 3"


def test_a_build_ends_with_that_error(tmp_path):
    with pytest.raises(TokenmillError, match="template was stopped"):
        records = [{"messages": byte_chats.turns("q", "a")}]
        byte_chats.build(tmp_path, records, source=LOOPS + byte_chats.TEMPLATE, max_bad="100%")
