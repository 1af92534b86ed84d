"""Recognition of cameras and stream URLs, and their names without credentials."""

import re
from os import PathLike
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from mixdet.errors import InputError

type Source = int | str | PathLike[str]

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_SCHEME_PATTERN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_SECRET_PATTERNS = (
    # User information. It extends to the last "@", since a password may contain any character.
    re.compile(r"(?s)^[^:]*://([^/?#]*:.*|[^/?#]*)@"),
    re.compile(r"(?i)%3A%2F%2F([^&]*)%40"),  # The same, in a URL that is a query value.
    re.compile(r"(?i)(?:pass|pw|token|key|secret|auth|sig|cred|session|jwt)[\w.-]{0,40}=([^&]*)"),
)
_MAX_STEM_LENGTH = 100


def is_url(source: object) -> bool:
    """Return whether `source` is a string that starts with a scheme and `://`."""
    return isinstance(source, str) and bool(_SCHEME_PATTERN.match(source))


def is_stream(source: Source) -> bool:
    """Return whether `source` is a URL, or a camera index: an int, or digits that name no file."""
    if not isinstance(source, str):
        return isinstance(source, int)
    return is_url(source) or (source.isdecimal() and not Path(source).exists())


def get_source_name(source: Source) -> str:
    """Return the name of `source` for messages and outputs, with `***` for a URL's secrets."""
    text = str(source)
    if not is_stream(source):
        return text
    if not is_url(source):
        return f"camera {text}"
    spans = sorted(m.span(1) for pattern in _SECRET_PATTERNS for m in pattern.finditer(text))
    name, position = "", 0
    for start, end in spans:
        name += f"{text[position:start]}***" if start > position else ""
        position = max(position, end)
    return name + text[position:]


def get_source_stem(source: Source) -> str:
    """Return a portable file name stem for the camera or URL `source`, without its secrets."""
    name = get_source_name(source).split("://", 1)[-1].partition("?")[0]
    return "-".join(re.findall(r"[a-zA-Z0-9]+", name))[:_MAX_STEM_LENGTH] or "stream"


def parse_url(url: str) -> SplitResult:
    """Return the percent-encoded components of `url`. Raises InputError if it is unsupported."""
    try:
        parts = urlsplit(_encode_user_information(url))
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:  # Its message can quote the password, so it must not be chained.
        is_valid = False
    if not is_valid or parts.scheme not in _SCHEMES:
        raise InputError(
            f"a stream's URL must have the scheme {', '.join(_SCHEMES)} and a valid host and port, "
            f"got {get_source_name(url)}. In a password, write / as %2F, ? as %3F and # as %23"
        )
    path, query = (quote(text, safe="%/?:@!$&'()*+,;=[]") for text in (parts.path, parts.query))
    return parts._replace(path=path, query=query, fragment="")


def _encode_user_information(url: str) -> str:
    def encode_match(match: re.Match[str]) -> str:
        fields = (quote(unquote(field), safe="") for field in match[2].split(":", 1))
        return f"{match[1]}{':'.join(fields)}@"

    return re.sub(r"^([^:]*://)([^/?#]*)@", encode_match, url)
