"""`streamnb dead`: seeing the dead letters, and sending them again."""

from collections import Counter
from pathlib import Path

import click
import msgspec

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.errors import InputError
from streamnb.settings import Settings

_MENDED = "Only the letters in this output of `dead list --json`, with their values as edited."
_REASON = "Only letters with this reason."
_reason = click.option("--reason", "reasons", multiple=True, metavar="CODE", help=_REASON)


class _Mended(msgspec.Struct):
    id: str
    value: str | None = None
    value_base64: bytes = b""  # In place of a value that is not UTF-8.


@click.group()
def dead() -> None:
    """List the records that were refused, and send them again."""


@dead.command("list")
@flags.with_settings(*flags.KAFKA)
@_reason
@flags.as_json
def list_letters(settings: Settings, reasons: tuple[str, ...], as_json: bool) -> None:
    """Count the letters that wait, by reason. With --json, print each one."""
    from streamnb.service.admin.replay import Letters

    counts, examples = Counter[tuple[str, str]](), {}
    with remote(settings) as service:
        for letter in Letters(service):
            if not reasons or letter.reason in reasons:
                if as_json:  # One at a time, since there may be millions.
                    item = msgspec.json.encode(letter.listed())
                    click.echo((b",\n" if counts else b"[\n") + item, nl=False)
                counts[kind := (letter.reason, letter.origin.topic)] += 1
                examples[kind] = letter.message
    if as_json:
        click.echo("\n]" if counts else "[]")
    elif counts:
        rows = [(f"{count:,}", *kind, examples[kind]) for kind, count in counts.most_common()]
        screen.say_table([("letters", "reason", "from", "such as"), *rows], right=(0,))
    else:
        screen.say("no dead letters wait")


@dead.command()
@flags.with_settings(*flags.KAFKA)
@_reason
@click.option("--mended", type=flags.INPUT_FILE, help=_MENDED)
@click.option("--dry-run", is_flag=True, help="Only say what would be sent.")
def replay(
    settings: Settings, reasons: tuple[str, ...], mended: Path | None, dry_run: bool
) -> None:
    """Send each letter that waits back to its topic, once. Mend the cause first."""
    from streamnb.service.admin.replay import Replay

    values = None if mended is None else _values_in(mended)
    with remote(settings, under_job=True) as service:
        done = Replay(service, reasons, values)
        done.run(is_dry=dry_run)
    sent = ", ".join(f"{count:,} to {topic}" for topic, count in sorted(done.sent.items()))
    screen.say(f"{'would send' if dry_run else 'sent'} {sent or 'nothing'}; {done.left:,} left")
    if done.superseded:
        screen.say(f"{done.superseded:,} with the default label give way to their events")
    if done.cut:
        screen.say(f"{done.cut:,} are not whole, and can only be sent with --mended")


def _values_in(file: Path) -> dict[str, bytes]:
    try:
        letters = msgspec.json.decode(file.read_text("utf-8-sig"), type=list[_Mended])
        if bare := [each.id for each in letters if each.value is None and not each.value_base64]:
            raise ValueError(f"letter {bare[0]} has no value")
        return {it.id: it.value_base64 if it.value is None else it.value.encode() for it in letters}
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{file} must be as `dead list --json` prints it: {error}") from None
