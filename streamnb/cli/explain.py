"""`streamnb explain`: why a past event got its posterior."""

import click

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.settings import Settings


@click.command()
@click.argument("event_id", metavar="ID")
@flags.with_settings(*flags.KAFKA)
@flags.as_json
def explain(event_id: str, settings: Settings, as_json: bool) -> None:
    """Show a past event's posterior, the features that it was scored with, and their shares."""
    with remote(settings, under_job=True) as service:
        found = service.explain(event_id)
    if as_json:
        screen.say_json(found)
        return
    posterior, why = found.posterior, found.explanation
    screen.say(f"{event_id}: {posterior['prediction']}, by version {posterior['model']}")
    screen.say(f"posteriors: {screen.ranked(posterior['posteriors'])}")
    nearest = "" if found.version == posterior["model"] else ", the nearest that is kept"
    version = f"version {found.version}{nearest}"
    screen.say(f"log-odds of {why['class']} over {why['versus']}, by {version}:")
    shares = why["features"] | {it: 0.0 for it in found.features if it not in why["features"]}
    rows = [[name, _shown(found.features.get(name)), f"{it:+z.2f}"] for name, it in shares.items()]
    rows.append(["bias", "", f"{why['bias']:+.2f}"])
    screen.say_table([["feature", "value", "share"], *rows], right=(2,))


def _shown(value: object) -> str:
    return "-" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
