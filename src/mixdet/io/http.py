"""An HTTP(S) client whose responses FFmpeg can read as files."""

from collections.abc import Iterator
from http.client import HTTPResponse, IncompleteRead
from urllib import request
from urllib.parse import SplitResult, unquote


class HttpClient:
    """Fetches `url` and the URLs that it refers to. Credentials go only to the host of `url`.

    Exceptions cannot pass through FFmpeg, so an error ends the file, and `check_errors` raises it.
    """

    def __init__(self, url: SplitResult, timeout: float) -> None:
        host = url.netloc.rpartition("@")[2]
        self.url = url._replace(netloc=host).geturl()
        """The URL without user information."""
        self.error: Exception | None = None
        self._timeout = timeout
        passwords = request.HTTPPasswordMgrWithDefaultRealm()
        if url.username is not None:
            credentials = unquote(url.username), unquote(url.password or "")
            passwords.add_password(None, f"{url.scheme}://{host}/", *credentials)
        self._opener = request.OpenerDirector()  # Unlike `build_opener`, it opens no local file.
        for handler in (
            request.ProxyHandler(),
            request.HTTPHandler(),
            request.HTTPSHandler(),
            request.UnknownHandler(),
            request.HTTPRedirectHandler(),
            request.HTTPDigestAuthHandler(passwords),
            request.HTTPBasicAuthHandler(passwords),
            request.HTTPDefaultErrorHandler(),
            request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def send_request(self, url: str, headers: dict[str, str] | None = None) -> HTTPResponse:
        """Return the response to a GET of `url`."""
        return self._opener.open(request.Request(url, headers=headers or {}), timeout=self._timeout)

    def open_file(self, url: str, _flags: int, options: dict[str, str]) -> ResponseBody:
        """Return the body of `url`, or of the byte range in `options`. It is PyAV's `io_open`."""
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        try:
            return ResponseBody(self, None if self.error else self.send_request(url, headers))
        except Exception as error:
            self.error = error
            return ResponseBody(self, None)

    def check_errors[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield `items` until a request or a read has failed, and then raise that error."""
        try:
            for item in items:
                if self.error:
                    break
                yield item
        finally:
            if self.error:
                raise self.error


class ResponseBody:
    """A file object that returns data as it arrives, and stores a read error in `client`."""

    def __init__(self, client: HttpClient, response: HTTPResponse | None) -> None:
        self._client, self._response = client, response

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or none at the end or after an error."""
        if self._response is None or self._client.error:
            return b""
        try:
            if not (data := self._response.read1(size)) and self._response.length:
                raise IncompleteRead(data)
        except Exception as error:
            self._client.error = error
            return b""
        return data

    def close(self) -> None:
        if self._response:
            self._response.close()
