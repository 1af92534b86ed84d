"""Downloads with bounded retries, and the extraction of a dataset's archives."""

import errno
import ssl
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import click
import pooch
import tenacity

from mixdet.errors import InputError
from mixdet.utils.files import create_temp_directory

_MAX_ATTEMPTS = 6
_MAX_DELAY_SECONDS = 60
_TRANSIENT_ERRNOS = (errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT)


def retry_download[Result](download: Callable[[], Result]) -> Result:
    """Return `download()`, retrying after HTTP 408, 429 and 5xx, timeouts and dropped connections.

    The delay doubles from 1 s, or follows Retry-After. The last error is raised after 6 attempts,
    or once the delays add up to 3 minutes. Other errors are raised immediately.
    """

    def compute_delay(state: tenacity.RetryCallState) -> float:
        response = getattr(state.outcome and state.outcome.exception(), "response", None)
        retry_after = getattr(response, "headers", {}).get("Retry-After", "")
        delay = int(retry_after) if retry_after.isdecimal() else 2 ** (state.attempt_number - 1)
        return min(delay, _MAX_DELAY_SECONDS)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=compute_delay,
        stop=lambda state: (
            state.attempt_number >= _MAX_ATTEMPTS or state.idle_for >= 3 * _MAX_DELAY_SECONDS
        ),
        before_sleep=lambda state: click.echo(
            f"Download interrupted; retrying in {state.upcoming_sleep:.0f} s.", err=True
        ),
        reraise=True,
    )(download)


def _is_transient(error: BaseException) -> bool:
    """Return whether a retry can help. It cannot when offline, or after a local error."""
    if isinstance(error, ValueError | InputError) or not isinstance(error, Exception):
        return False
    cause: BaseException | None = error
    while cause:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        if isinstance(cause, OSError) and cause.errno:
            return cause.errno in _TRANSIENT_ERRNOS or isinstance(cause, ssl.SSLEOFError)
        cause = cause.__cause__ or cause.__context__
    return True


def fetch_archives(archives: Mapping[str, str], directory: Path) -> None:
    """Download tar `archives`, given as {url: SHA-256}, and extract them into `directory`.

    `directory` appears atomically; a non-empty one is left unchanged. The archives are kept in
    its sibling `downloads/`, where they can also be placed manually.
    """
    if directory.is_dir() and any(directory.iterdir()):
        return
    downloads = directory.parent / "downloads"
    paths = [_download_archive(url, sha256, downloads) for url, sha256 in archives.items()]
    with create_temp_directory(directory.parent) as temp_directory:
        for path in paths:
            try:
                with tarfile.open(path) as archive:
                    archive.extractall(temp_directory / "contents", filter="data")
            except (tarfile.TarError, OSError, EOFError, KeyError) as error:
                raise InputError(f"{path}: cannot be extracted ({error})") from error
        (temp_directory / "contents").replace(directory)


def _download_archive(url: str, sha256: str, directory: Path) -> Path:
    path = directory / PurePosixPath(urlsplit(url).path).name
    try:
        retry_download(
            lambda: pooch.retrieve(url, f"sha256:{sha256}", path.name, directory, progressbar=True)
        )
    except OSError as error:
        message = f"{url}: cannot be downloaded ({error}). Try again, or save it as {path}"
        raise InputError(message) from error
    except ValueError as error:
        raise InputError(f"{url}: {error}") from error
    return path
