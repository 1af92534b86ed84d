"""Reading text, XML, JSON, YAML and CSV files with size limits. Every failure is a FileError."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml
from lxml import etree

from mixdet.errors import InputError

MEGABYTE = 1_000_000
MAX_JSON_BYTES = 500 * MEGABYTE  # COCO's own training file has 470 MB.
MAX_TEXT_BYTES = 50 * MEGABYTE
MAX_YAML_BYTES = 1 * MEGABYTE

type Element = etree._Element


class FileError(InputError):
    """`file` cannot be used, for the reason in `message`."""

    def __init__(self, file: Path, message: str) -> None:
        super().__init__(file, message)
        self.file = file
        self.message = message

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def find_files(directory: Path) -> list[Path]:
    """Return the non-hidden files under `directory`, sorted. Symlinks are followed."""
    return list(iterate_files(directory))


def iterate_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the paths of `find_files` lazily, since a `Path` takes about a kilobyte."""
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    try:
        names = sorted(child.name for child in directory.iterdir())
    except OSError as error:
        raise FileError(directory, f"cannot be listed ({error.strerror})") from error
    for name in names:
        if name.startswith(".") or name == "__MACOSX":
            continue
        if (child := directory / name).is_dir():
            yield from iterate_files(child, ancestors | {resolved})
        else:
            yield child


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, a regular file of at most `max_bytes`."""
    try:
        if not path.is_file():
            raise FileError(path, "not a regular file" if path.exists() else "no such file")
        if path.stat().st_size > max_bytes:
            raise FileError(path, f"larger than the limit of {max_bytes // MEGABYTE} MB")
        return path.read_bytes()
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror})") from error


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 text file `path`."""
    try:
        return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(path, "not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of the UTF-8 text file `path`."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_xml(path: Path) -> Element:
    """Return the root of the XML file `path`, with lower-case tags and no namespaces."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, MAX_TEXT_BYTES), parser)
    except etree.XMLSyntaxError as error:
        message = f"not valid XML, or not in its declared encoding (by default UTF-8): {error.msg}"
        raise FileError(path, message) from error
    if next(root.iter(etree.Entity), None) is not None:
        raise FileError(path, "has XML entities, which are not allowed")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_json(path: Path) -> Any:
    """Return the value in the JSON file `path`."""
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except UnicodeDecodeError as error:
        raise FileError(path, "not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"not valid JSON: {error}") from error


def read_yaml(path: Path) -> Any:
    """Return the YAML value in `path`. Scalars stay strings, so a class may be named `no`."""
    try:
        return yaml.load(read_bytes(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FileError(path, f"not valid UTF-8 YAML: {' '.join(str(error).split())}") from error


type CsvRows = Iterator[tuple[int, list[str]]]

_MAX_TITLE_ROWS = 20
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,' ]\d{3})+")
_DECIMAL = re.compile(r"(?![1-9]\d{0,2}[.,]\d{3}$)-?[\d.,' ]*([.,])\d+")  # Excludes 1,234.


def parse_csv(
    path: Path, text: str, is_first_row: Callable[[list[str]], object]
) -> tuple[str, CsvRows] | None:
    """Return the delimiter of `text` and its non-blank rows as (1-based line number, fields).

    The rows start at the first that satisfies `is_first_row`, which receives stripped fields;
    without such a row, the result is None. Invalid quoting raises a FileError that names `path`.
    """
    stream = io.StringIO(text, newline="")

    def iterate_rows(line: str, offset: int, delimiter: str) -> CsvRows:
        lines = chain([line], stream)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield from ((offset + reader.line_num, r) for r in reader if any(map(str.strip, r)))
        except csv.Error as error:
            raise FileError(
                path, f"line {offset + reader.line_num}: invalid CSV: {error}"
            ) from None

    for offset, line in enumerate(islice(stream, _MAX_TITLE_ROWS + 1)):
        for delimiter in ",;\t":
            prefix = line[: csv.field_size_limit()]
            fields = next(csv.reader([prefix], delimiter=delimiter, skipinitialspace=True))
            if is_first_row([field.strip() for field in fields]):
                return delimiter, iterate_rows(line, offset, delimiter)
    return None


def detect_decimal_mark(fields: Iterable[str], delimiter: str) -> str:
    """Return the decimal mark of the first unambiguous field, or the default for `delimiter`."""
    match = next(filter(None, map(_DECIMAL.fullmatch, fields)), None)
    return match[1] if match else "," if delimiter == ";" else "."


def parse_localised_number(field: str, decimal_mark: str) -> float:
    """Return the value of `field`, which may have thousands separators; NaN if it is invalid."""
    integer, mark, fraction = unicodedata.normalize("NFKC", field).partition(decimal_mark)
    if _GROUPED_DIGITS.fullmatch(integer):
        integer = re.sub(r"\D", "", integer)
    try:
        return float(f"{integer}.{fraction}" if mark else integer)
    except ValueError:
        return math.nan
