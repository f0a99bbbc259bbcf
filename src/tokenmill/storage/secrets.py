"""Passwords and signatures in URLs. Only the URL without them is ever stored or shown.

The whole URL stays in this process's memory. Work on another machine gets it in an environment variable.
"""

import json
import os
import re

from tokenmill.errors import UsageError

VARIABLE = "TOKENMILL_URLS"
_USER = re.compile(r"(?<=://)[^/\s]*@")  # to the last @, since a password may hold one
_QUERY = re.compile(r"(?<=://)([^\s?]*)\?\S*")
_WEB = ("http://", "https://")
_typed: dict[str, str] = {}  # Each URL as it was typed, by the form in which it is shown.


def scrub(message: str) -> str:
    """Remove passwords and queries from another library's message, which may quote a URL whole."""
    return _QUERY.sub(r"\1", _USER.sub("", message))


def blanked(text: str) -> str:
    """Like `scrub`, but each character that it would remove becomes a dot, so that the others keep their places."""
    text = _USER.sub(lambda found: "•" * len(found[0]), text)
    return _QUERY.sub(lambda found: found[1].ljust(len(found[0]), "•"), text)


def _known() -> dict[str, str]:
    return json.loads(os.environ.get(VARIABLE, "{}")) | _typed


def environment() -> dict[str, str]:
    """The variable that passes the secrets on to a task, if there are any."""
    known = {shown: url for shown, url in _known().items() if shown != url}
    return {VARIABLE: json.dumps(known)} if known else {}


def refuse_keys(url: str) -> None:
    if re.match(r"s3a?://[^/:]*:.*@", url):
        raise UsageError("Keys do not go in an S3 URL. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")


def hide(url: str, taken: set[str]) -> str:
    """The URL without its secrets, and unlike any in `taken`, to which it is added."""
    refuse_keys(url)
    shown = plain = _USER.sub("", re.split("[?#]", url)[0] if url.startswith(_WEB) else url)
    known, copies = _known(), 1
    while shown in taken and known.get(shown, shown) != url:  # they differ only in the query
        copies += 1
        shown = f"{plain}#{copies}"
    taken.add(shown)
    if shown != url or shown in known:
        _typed[shown] = url
    return shown


def reveal(url: str) -> str:
    """The URL as it was typed, with the secrets that `hide` took out."""
    known = _known()
    if url in known or url.startswith(_WEB):
        return known.get(url, url)
    for shown, whole in known.items():  # a file of a folder that has a password
        if not shown.startswith(_WEB) and shown.split("/")[:3] == url.split("/")[:3]:
            return "/".join([*whole.split("/")[:3], *url.split("/")[3:]])
    return url
