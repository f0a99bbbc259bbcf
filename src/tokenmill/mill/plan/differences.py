"""How one plan differs from another, in words for the user."""

from tokenmill.config.options import flag
from tokenmill.core.schema import dump
from tokenmill.mill.plan.model import Plan

_NAMES_SHOWN = 3


def changed_settings(old: Plan, new: Plan) -> dict[str, str]:
    """By the name of each setting that differs, a sentence that says how."""

    def shown(plan: Plan, name: str) -> object:
        if name == "keep" and plan.recipe.keep:
            return ",".join(field if own == field else f"{own}={field}" for own, field in plan.recipe.keep)
        value = plan.contents.tokenizer if name == "tokenizer" else plan.settings.get(name, "not given")
        return "none" if value is None else value

    return {
        name: f"{flag(name)} was {shown(old, name)} and is now {shown(new, name)}"
        for name in sorted(old.settings.keys() | new.settings.keys())
        if dump(old.settings.get(name)) != dump(new.settings.get(name))
    }


def differences(old: Plan, new: Plan) -> list[str]:
    lines = list(changed_settings(old, new).values())
    before, after = ({file.identity.url: file.identity for file in plan.inputs} for plan in (old, new))
    changes = {
        "added": [url for url in after if url not in before],
        "removed": [url for url in before if url not in after],
        "changed": [url for url in after if before.get(url, after[url]) != after[url]],
    }
    for verb, urls in changes.items():
        more = f" and {len(urls) - _NAMES_SHOWN:,} more" if len(urls) > _NAMES_SHOWN else ""
        if urls:
            lines.append(f"{verb}: {', '.join(urls[:_NAMES_SHOWN])}{more}")
    return lines or ["the inputs are in another order"]


def refusal(what: str, old: Plan, new: Plan, advice: str = "") -> str:
    lines = "\n  ".join([f"{what} from other inputs or settings:", *differences(old, new)])
    return f"{lines}\n{advice}Give --update to redo only what changed, --overwrite to start afresh, or another -o."
