"""Detections as COCO JSON: images, categories, and annotations that have a score."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from mixdet.data.formats import coco
from mixdet.data.formats.coco import IdsByName
from mixdet.errors import InputError
from mixdet.evaluate.records import match_image_names
from mixdet.evaluate.table import DetectionTable, ImageResult, format_frame_name
from mixdet.io.files import read_json

type IdNamePairs = Sequence[tuple[int | str, str]]

_BoxSide = Annotated[FiniteFloat, Field(ge=0)]


@dataclass(slots=True)
class _Image:
    id: int | str
    file_name: str
    frame: int = 0


@dataclass(slots=True)
class _Category:
    id: int | str
    name: str


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, _BoxSide, _BoxSide]
    score: FiniteFloat


@dataclass(slots=True)
class _DetectionDocument:
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


@dataclass(slots=True)
class _Label:
    category_id: int | str


@dataclass(slots=True)
class _LabelDocument:
    images: list[_Image]
    categories: list[_Category]
    annotations: Sequence[_Label] = ()


class _ListedImage(NamedTuple):
    name: str
    path: Path
    id: int | str


def write_coco(file: IO[str], results: Iterable[ImageResult], labels: Sequence[str]) -> None:
    """Stream `results` to `file` as a COCO document, including images without detections."""

    def create_entries(image_id: int, result: ImageResult) -> coco.ImageEntries:
        image = coco.create_image_entry(image_id, result.image, result.width, result.height)
        image |= {} if result.frame is None else {"frame": result.frame}
        return image, _iterate_annotations(result, image_id, category_ids)

    category_ids = {label: i for i, label in enumerate(labels, start=1)}
    header = {"info": {"description": "Detections by mixdet"}}
    coco.write_document(file, header, starmap(create_entries, enumerate(results, 1)), category_ids)


def write_results(
    file: IO[str], results: Iterable[ImageResult], image_ids: IdsByName, category_ids: IdsByName
) -> None:
    """Stream `results` to `file` as the results list that pycocotools' `loadRes` reads."""
    annotations = (
        _iterate_annotations(result, image_ids[result.image], category_ids) for result in results
    )
    file.write("[")
    for count, annotation in enumerate(chain.from_iterable(annotations), start=1):
        coco.write_item(file, count, annotation)
    file.write("\n]\n")


def _iterate_annotations(result: ImageResult, image_id: int | str, ids: IdsByName) -> Iterator:
    is_tracked = result.detections.track_ids is not None
    for label, score, box, track_id in result.iterate_rows():
        fields = {"score": score, "track_id": track_id} if is_tracked else {"score": score}
        yield coco.create_annotation(image_id, ids[label], box) | fields


def read_coco_ids(path: Path, images: Iterable[str]) -> tuple[IdsByName, IdsByName]:
    """Return the ids in the COCO file at `path` for `images`, and for all its categories."""
    document = _validate_json(path, _LabelDocument, read_json(path))
    listed = [
        _ListedImage(item.file_name, path.parent / item.file_name, item.id)
        for item in document.images
    ]
    try:
        matched = match_image_names(images, listed, hint="give only the images that it lists")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    image_ids = {image: item.id for image, item in matched.items()}
    # A name may occur twice, as a supercategory and as a class: prefer the id that is in use.
    used = {item.category_id for item in document.annotations}
    categories = sorted(document.categories, key=lambda item: item.id in used)
    return image_ids, {item.name.strip(): item.id for item in categories}


def read_coco(
    path: Path, image_ids: IdNamePairs = (), category_ids: IdNamePairs = ()
) -> DetectionTable:
    """Return the detections of a COCO document, or of a results list with the given ids."""
    content = read_json(path)
    if isinstance(content, list):
        if not image_ids:
            raise InputError(
                f"{path}: a COCO results list has only ids, so the images "
                "to be scored must be labelled in the COCO JSON that defines them"
            )
        content = {
            "images": [{"id": key, "file_name": name} for key, name in image_ids],
            "categories": [{"id": key, "name": name} for key, name in category_ids],
            "annotations": content,
        }
    document = _validate_json(path, _DetectionDocument, content)
    files = [(item.id, format_frame_name(item.file_name, item.frame)) for item in document.images]
    images = _index_names(path, "images", files)
    labels = _index_names(
        path, "categories", [(item.id, item.name) for item in document.categories]
    )
    annotations = document.annotations
    for i, item in enumerate(annotations):
        if str(item.image_id) not in images:
            raise InputError(f"{path}: annotations.{i}: no image has id {item.image_id}")
        if str(item.category_id) not in labels:
            raise InputError(f"{path}: annotations.{i}: no category has id {item.category_id}")
    boxes = np.array([item.bbox for item in annotations]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return DetectionTable.from_columns(
        images=[images[str(item.image_id)] for item in annotations],
        labels=[labels[str(item.category_id)] for item in annotations],
        scores=[item.score for item in annotations],
        boxes=boxes,
    )


def _validate_json[T](path: Path, schema: type[T], content: object) -> T:
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "not COCO JSON"
        raise InputError(f"{path}: {location}: {first['msg']}") from None


def _index_names(path: Path, section: str, entries: IdNamePairs) -> dict[str, str]:
    names: dict[str, str] = {}
    for key, name in entries:
        if names.setdefault(str(key), name) != name:
            raise InputError(
                f"{path}: id {key} is used by two {section}: {names[str(key)]}, {name}"
            )
    return names
