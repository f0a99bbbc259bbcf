"""Tools and calls as text, in MindSpeed-LLM's two styles. The wording is what its models were trained on."""

import json
import re
from collections import Counter
from typing import Any

from tokenmill.chat.base import BadChat

_FAILURES = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_QWEN3 = (
    "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with "
    "function signatures within <tools></tools> XML tags:\n<tools>%s\n</tools>\n\nFor each function call, return "
    "a json object with function name and arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n"
    '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)
_DEFAULT = (
    "You have access to the following tools:\n%sUse the following format if using a tool:\n```\nAction: tool name "
    "(one of [%s]).\nAction Input: the input to the tool, in a JSON format representing the kwargs "
    '(e.g. ```{"input": "hello world", "num_beams": 5}```).\n```\n'
)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _described(tool: dict[str, Any]) -> str:
    lines, parameters = [], tool["parameters"]
    for name, about in parameters["properties"].items():
        required = ", required" if name in parameters.get("required", []) else ""
        among = f", should be one of [{', '.join(about['enum'])}]" if about.get("enum") else ""
        items = f", where each item should be {about['items'].get('type', '')}" if about.get("items") else ""
        lines.append(
            f"  - {name} ({about.get('type', '')}{required}): {about.get('description', '')}{among}{items}\n"
        )
    return (
        f"> Tool Name: {tool['name']}\nTool Description: {tool.get('description', '')}\n"
        f"Tool Args:\n{''.join(lines)}\n"
    )


def tool_text(source: str, qwen3: bool, damage: Counter[str]) -> str:
    try:
        if not (tools := json.loads(source)):
            return ""
        if qwen3:
            wrapped = (
                t if t.get("type") == "function" else {"type": "function", "function": t} for t in tools
            )
            return _QWEN3 % "".join(f"\n{_json(tool)}" for tool in wrapped)
        return _DEFAULT % ("".join(map(_described, tools)), ", ".join(tool["name"] for tool in tools))
    except _FAILURES as error:
        if qwen3:
            problem = f"Its tools are not a JSON list of objects ({error}). Mend them."
            raise BadChat("bad_chat", problem) from None
        damage["tools_lost"] = 1
        return ""


def plain_call(content: str, damage: Counter[str]) -> dict[str, str]:
    try:
        call = json.loads(content)
        return {"name": call["name"] + "", "arguments": _json(call["arguments"])}
    except _FAILURES:
        damage["call_lost"] = 1
        return {"name": "", "arguments": ""}


def qwen3_calls(content: str) -> str:
    found = re.search("<think>.*</think>", content, re.DOTALL)
    thought = found[0] if found else ""
    try:
        given = json.loads(content.replace(thought, ""))
        listed = given if isinstance(given, list) else [given]
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in listed]
    except _FAILURES as error:
        problem = f"A function call is not JSON with a name and arguments ({error}). Mend it."
        raise BadChat("bad_chat", problem) from None
    return thought + "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)
