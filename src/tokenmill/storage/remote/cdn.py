"""Reading one file of the Hub at the signed address that a `resolve` request gives for it.

The Hub limits those requests, and its CDN has no such limit. So a file is resolved once, and again only when
its address is refused, as an expired one is.
"""

from collections.abc import Callable, Mapping
from urllib.parse import urljoin, urlsplit

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError
from tokenmill.storage.remote import web
from tokenmill.storage.remote.addresses import SharedAddress
from tokenmill.storage.remote.retry import Transient

_MOST_REDIRECTS = 10
Read = Callable[[web.Response], bytes]


class ResolvedFile:
    """`hub_headers` hold the user's token, and go to the Hub alone."""

    def __init__(self, file: Input, resolve_url: str, hub_headers: Mapping[str, str]) -> None:
        self._file, self._resolve_url, self._hub_headers = file, resolve_url, hub_headers
        self._shared = SharedAddress(f"{resolve_url} {hub_headers.get('authorization')}")
        self._address: str | None = None

    def request(self, headers: Mapping[str, str], read: Read) -> bytes:
        """Make one attempt at a range."""
        refused = None
        while True:
            with self._shared.turn():
                known = [each for each in (self._shared.read(), self._address) if each and each != refused]
                found = known[0] if known else self._resolve(read)
                if isinstance(found, bytes):
                    return found
                if not known:
                    self._shared.write(found)
                self._address = found
            try:
                own = self._hub_headers if self._on_hub(found) else {}
                return web.request(self._file.url, found, {**own, **headers}, read)
            except web.Refused as error:
                if refused or not known:  # The address is new, so its age is not the cause.
                    raise error if self._on_hub(found) else self._refusal(error.status) from None
                refused = found

    def _on_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._resolve_url)[:2]

    def _resolve(self, read: Read) -> str | bytes:
        """The file's address, or what `read` makes of a small file that the Hub sends itself."""
        url = self._resolve_url

        def use(response: web.Response) -> str | bytes | None:
            if response.is_redirect:
                return urljoin(url, response.headers["location"])
            return read(response) if self._file.size <= web.SMALL_FILE else None

        # No range is named, since the address would then be valid for that range alone.
        headers = {**self._hub_headers, "Accept-Encoding": "identity"}
        for _ in range(_MOST_REDIRECTS):
            answer = web.request(self._file.url, url, headers, use, follow=False)
            if answer is None:  # A mirror with no CDN sends large files itself.
                return url
            if isinstance(answer, bytes) or not self._on_hub(answer):
                return answer
            url = answer
        raise TokenmillError(f"{self._file.url}: the Hub redirects in a circle. Check HF_ENDPOINT.")

    def _refusal(self, status: int) -> Exception:
        cause = f"the Hub gave access, but its CDN answered {status}"
        if status == 403:  # The CDN has answered so for a while even for public files.
            return Transient(cause, outage=True)
        return TokenmillError(
            f"{self._file.url}: {cause}. Check any proxy, and run the same command later: finished work is kept."
        )
