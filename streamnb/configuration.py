"""Settings from flags or arguments, over STREAMNB_* variables, over the TOML file."""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import inspect

from streamnb.errors import SettingsError
from streamnb.files.names import find
from streamnb.job import Job
from streamnb.model.options import Options
from streamnb.settings import Settings


def fields_of(struct: type[msgspec.Struct]) -> dict[str, inspect.Field]:
    return {it.name: it for it in cast(inspect.StructType, inspect.type_info(struct)).fields}


FIELDS = fields_of(Settings) | fields_of(Options)
# These are worked out, and never given.
_OF_A_MODEL = "outdates", "withheld", "inherited"
for _derived in ("model_options", "job_asked", "given", "own_job", *_OF_A_MODEL):
    del FIELDS[_derived]
_PREFIX = "STREAMNB_"
CONFIG_VARIABLE = f"{_PREFIX}CONFIG"
# What the history reads itself, the tests' variables, and Kubernetes' for a Service streamnb-*.
_NOT_SETTINGS = re.compile(r"^history_secret$|^test_|(^|_)(port|service_host)(_|$)")


def load_settings(
    config: Path | None, environment: Mapping[str, str], flags: Mapping[str, Any]
) -> Settings:
    chosen: dict[str, Any] = {}
    for layer in (_from_file(config), _from_environment(environment), _from_flags(flags)):
        for name, value in layer.items():
            if name in ("kafka", "registry") and isinstance(chosen.get(name), dict):
                # Of two spellings of a client setting the last counts, so this layer's go last.
                value = {key: it for key, it in chosen[name].items() if key not in value} | value
            chosen[name] = value
    asked = {name: chosen.pop(name) for name in Options.__struct_fields__ if name in chosen}
    if isinstance(budget := asked.get("budget"), dict):
        asked["budget"] = {name: share(given) for name, given in budget.items()}
    # A format for the history's time need be given only once.
    history, formats = chosen.get("history"), asked.get("time_formats", {})
    if isinstance(history, dict) and isinstance(formats, dict) and (time := history.get("time")):
        chosen["history"] = history = {"time_format": formats.get(str(time))} | history
        is_dropped = isinstance(drop := history.get("drop"), list | tuple) and time in drop
        if isinstance(history["time_format"], str) and not is_dropped:
            asked["time_formats"] = {str(time): history["time_format"]} | formats
    chosen["job_asked"] = _keys_in({it: chosen.get(it) for it in Job.__struct_fields__})
    try:
        options = msgspec.convert(asked, Options, strict=False)
        chosen["model_options"] = {name: getattr(options, name) for name in asked}
        settings = msgspec.convert(chosen, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(_explained(str(error))) from None
    if spec := settings.history:
        for name in (it for it in spec.drop if find(it, spec.fields) not in (it, None)):
            raise SettingsError(f"[history] drops {name!r}, but reads it in another spelling")
    return settings


def _keys_in(table: Mapping[str, object]) -> list[str]:
    """Those that have a value, and after a dot those of the tables within."""
    found = [name for name, value in table.items() if value is not None]
    tables = {name: it for name, it in table.items() if isinstance(it, dict)}
    return found + sorted(f"{name}.{key}" for name, it in tables.items() for key in _keys_in(it))


def share(given: object) -> float:
    """A number between 0 and 1.

    >>> share("0.5%"), share(0.25)
    (0.005, 0.25)
    """
    with suppress(ValueError):
        if 0 < (number := float(re.sub("%$", "e-2", str(given)))) < 1:
            return number
    raise SettingsError(f"give a share such as 0.5% or 0.005, below 100%; got {given!r}")


def _from_file(config: Path | None) -> dict[str, Any]:
    if config is None:
        return {}
    try:
        table = msgspec.toml.decode(config.read_text("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{config} must be TOML in UTF-8: {error}") from None
    for key in table.keys() - FIELDS.keys():
        raise _unknown(f"key {key!r} in {config}", key)
    return table


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, text in environment.items():
        name = variable.removeprefix(_PREFIX).lower()
        table, _, key = name.partition("_")
        if not variable.startswith(_PREFIX) or name == "config":
            continue
        if name in ("http_token", "history_secret") and not (text := text.strip()):
            raise SettingsError(f"{variable} is empty; mend its source, or unset it to do without")
        if not text or _NOT_SETTINGS.search(name):
            continue
        if table in ("kafka", "registry") and key:
            found.setdefault(table, {})[key] = text
        elif name in FIELDS:
            found[name] = _from_text(name, text)
        else:
            raise _unknown(f"variable {variable}", name)
    return found


def _from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    for name in flags.keys() - FIELDS.keys():
        raise _unknown(f"setting {name!r}", name)
    found: dict[str, Any] = {
        name: _from_text(name, value) if isinstance(value, str) else value
        for name, value in flags.items()
        if value is not None
    }
    client = found.get("kafka", ())
    return found | {"kafka": client if isinstance(client, dict) else _pairs("-X", client)}


def _from_text(name: str, text: str) -> object:
    kinds = {type(kind) for kind in _alternatives(FIELDS[name].type)}
    if kinds & {inspect.VarTupleType, inspect.DictType, inspect.StructType}:
        if not text.lstrip().startswith(("{", '["')):
            parts = text.split(",")
            return parts if inspect.VarTupleType in kinds else _pairs(name, parts)
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            raise SettingsError(f"{name}: {error}") from None
    if inspect.FloatType in kinds and re.fullmatch(r"[0-9.][0-9.eE+-]*", text):
        try:
            return float(text)
        except ValueError:
            raise SettingsError(f"{name} must be a number, got {text!r}") from None
    return text


def _pairs(name: str, pairs: Iterable[str]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(equals for _, equals, _ in split):
        raise SettingsError(f"{name} takes KEY=VALUE")  # What came may be a secret.
    return {key.strip(): value for key, _, value in split}


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return [kind]


def choices_of(field: inspect.Field) -> list[str]:
    kinds = [it for it in _alternatives(field.type) if not isinstance(it, inspect.NoneType)]
    is_choice = len(kinds) == 1 and isinstance(kinds[0], inspect.LiteralType)
    return list(map(str, cast(inspect.LiteralType, kinds[0]).values)) if is_choice else []


def _unknown(what: str, name: str) -> SettingsError:
    close = difflib.get_close_matches(name, FIELDS, n=1)
    return SettingsError(f"unknown {what}" + (f"; did you mean {close[0]!r}?" if close else ""))


def _explained(message: str) -> str:
    """msgspec's "Problem - at `$.name`" as "setting name: Problem"."""
    problem, _, where = message.partition(" - at `$.")
    if not where:
        return message
    name = where.removesuffix("`")
    choices = choices_of(FIELDS[name]) if name in FIELDS else []
    return f"setting {name}: {problem}" + (f"; choose from {', '.join(choices)}" if choices else "")
