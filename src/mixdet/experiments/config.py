"""Validation of a run's config against the schema."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from mixdet.errors import InputError
from mixdet.experiments.grid import VARIANTS
from mixdet.training.clustering.measures import MEASURE_NAMES

type Config = dict[str, Any]


def validate_config(config: Config, schema_path: Path) -> Config:
    """Return `config` with the schema's defaults and types, or raise an InputError."""
    schema = yaml.safe_load(schema_path.read_bytes())
    # `validation` and `experiments` alias the block schema of `grid`.
    block, c = schema["properties"]["grid"]["items"]["properties"], schema["properties"]["c"]
    block["measures"]["items"]["enum"] = MEASURE_NAMES
    block["variants"]["items"]["enum"] = list(VARIANTS)
    c["properties"] = dict.fromkeys(MEASURE_NAMES, c["additionalProperties"])
    c["additionalProperties"] = False
    config = _apply_schema(config, schema)
    if error := best_match(Draft202012Validator(schema).iter_errors(config)):
        raise InputError(f"config{error.json_path.removeprefix('$')}: {error.message}")
    return config


def _apply_schema(value: Any, schema: Any) -> Any:
    """Return `value` with the defaults and scalar types of `schema`, recursively."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_apply_schema(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return _coerce_scalar(value, schema.get("type"))
    fields, fallback = schema.get("properties", {}), schema.get("additionalProperties")
    value = {key: field["default"] for key, field in fields.items() if "default" in field} | value
    return {key: _apply_schema(item, fields.get(key, fallback)) for key, item in value.items()}


def _coerce_scalar(value: Any, json_type: str | None) -> Any:
    """Return `value` as `json_type`: YAML reads 1e-3 as a string, and a class 7 as an integer."""
    if json_type == "string" and type(value) is int:
        return str(value)
    if json_type == "boolean" and isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), value)
    if json_type in ("number", "integer") and isinstance(value, str | float):
        with suppress(ValueError):
            if math.isfinite(parsed := float(value)):
                return int(parsed) if json_type == "integer" and parsed.is_integer() else parsed
        return str(value)  # The schema rejects it.
    return value
