"""The flags that commands share, most of them derived from `Settings` and `FileOptions`."""

import csv
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import click
import msgspec

from streamnb.configuration import CONFIG_VARIABLE, FIELDS, choices_of, fields_of, load_settings
from streamnb.files.options import FileOptions
from streamnb.model.options import Options
from streamnb.settings import Topics

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

MODEL = Options.__struct_fields__
TOPICS = tuple(f"{purpose}_topic" for purpose in Topics.__struct_fields__)
KAFKA = ("bootstrap", "name", "champion", "kafka", *TOPICS)
LATE_LABELS = ("window", "grace", "default_label", "default_sample", "label_order")
# No output may be one of these parameters' files. Each is eager, so that it is known by then.
_INPUTS = {"file": "file of events", "config": "file of settings", "model": "model"}


class _Output(click.Path):
    """A file to write. It is checked before the work, and not after it."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        path = cast(Path, super().convert(value, param, ctx))
        if path.exists() and not path.is_file():  # A pipe or a device, which has nothing to lose.
            return path
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            self.fail(f"{str(path.parent)!r} is not a folder to write in", param, ctx)
        for name, what in _INPUTS.items() if path.exists() else ():
            read = ctx.params.get(name)
            if isinstance(read, str | Path) and read != "-" and path.samefile(read):
                self.fail(f"this would overwrite the {what}", param, ctx)
        return path


EVENTS_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = _Output(dir_okay=False, path_type=Path)

events_file = click.argument("file", type=EVENTS_FILE, is_eager=True)
model_output = click.option(
    "-o", "--output", required=True, type=OUTPUT_FILE, help="The model file to write."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
positive = click.option(
    "--positive",
    metavar="CLASS",
    help="The class to give average precision and ROC AUC for.  [default: a rare class]",
)
time = click.option("--time", metavar="COLUMN", help="The events' times, if the guess is wrong.")
label_time = click.option("--label-time", metavar="COLUMN", help="When each label became known.")
_config = click.option(
    "-c",
    "--config",
    type=INPUT_FILE,
    envvar=CONFIG_VARIABLE,
    is_eager=True,
    help="A TOML file of settings.",
)


def with_settings(*names: str) -> Decorator:
    """Give a command `-c` and a flag for each name, and pass it the outcome as `settings`."""

    def load(config: Path | None, **given: Any) -> object:
        if click.get_current_context().args:
            raise click.UsageError("an argument is left over; quote a value that has spaces")
        return load_settings(config, os.environ, given)

    return gathered("settings", load, {"config": _config} | flags_for(names))


def with_file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the flags for reading a file, and pass it the outcome as `file_options`."""
    flags = {name: _flag(field) for name, field in fields_of(FileOptions).items()}
    return gathered("file_options", _file_options, flags)(command)


def gathered(name: str, make: Callable[..., object], flags: dict[str, Decorator]) -> Decorator:
    """Give a command these `flags`, and in their place the argument that `make` makes of them."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def run(**arguments: Any) -> Any:
            made = make(**{each: arguments.pop(each) for each in flags})
            return command(**arguments, **{name: made})

        decorated: Callable[..., Any] = run
        for flag in reversed(flags.values()):
            decorated = flag(decorated)
        return decorated

    return decorate


def flags_for(settings: Iterable[str]) -> dict[str, Decorator]:
    return {name: _client_flag if name == "kafka" else _flag(FIELDS[name]) for name in settings}


def _flag(field: msgspec.inspect.Field) -> Decorator:
    flag, about = field.name.replace("_", "-"), cast(Any, field.type).extra_json_schema
    text = about["description"]
    if field.default not in (None, False, ()):
        text += f"  [default: {'on' if field.default is True else field.default}]"
    if isinstance(field.default, bool):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    if choices := choices_of(field):
        return click.option(f"--{flag}", type=click.Choice(choices, False), help=text)
    short = ["-b"] if flag == "bootstrap" else []
    metavar = about.get("title") or ("NUMBER" if isinstance(field.default, int | float) else "TEXT")
    return click.option(*short, f"--{flag}", metavar=metavar, multiple=flag == "ignore", help=text)


def _file_options(ignore: tuple[str, ...], delimiter: str | None, **others: Any) -> FileOptions:
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.UsageError("--delimiter takes one character, such as ';', or 'tab'")
    given = {name: it for name, it in others.items() if it is not None} | {"delimiter": delimiter}
    try:
        given["ignore"] = [name for row in csv.reader(ignore) for name in row if name]
        return msgspec.convert(given, FileOptions, strict=False)
    except csv.Error:
        raise click.UsageError("in --ignore, put a name with a line break in quotes") from None
    except msgspec.ValidationError as error:
        raise click.UsageError(str(error).replace("$.", "--")) from None


def _keep_secrets(context: click.Context, _: object, pairs: tuple[str, ...]) -> tuple[str, ...]:
    """Click would repeat a stray argument, which after `-X` may be a password."""
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("-X takes KEY=VALUE, with no space between them")
    context.allow_extra_args = bool(pairs)
    return pairs


_client_flag = click.option(
    "-X",
    "kafka",
    multiple=True,
    metavar="KEY=VALUE",
    help="A kafka-python client setting.",
    callback=_keep_secrets,
    is_eager=True,
)
