"""`streamnb compare`."""

import click

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.settings import Settings

_LIMITS, _LIMIT = click.IntRange(100, 10**7), "The most labels to compare on."


@click.command()
@click.argument("other_name")
@flags.with_settings(*flags.KAFKA)
@click.option("--limit", type=_LIMITS, default=20_000, show_default=True, metavar="N", help=_LIMIT)
@flags.positive
@flags.as_json
def compare(
    other_name: str, settings: Settings, limit: int, positive: str | None, as_json: bool
) -> None:
    """Score this model and OTHER_NAME on the latest labels that neither had learned."""
    from streamnb.evaluation.figures import side_by_side
    from streamnb.service.admin.compare import compare as compare_names

    with remote(settings, under_job=True) as service:
        found = compare_names(service, other_name, limit, positive)
    if as_json:
        screen.say_json(found)
        return
    screen.say(f"On the latest {found.labels:,} labels, which neither version had learned:")
    named = {
        f"{name}: version {own['version']}, from {own['events']:,} events": own
        for name, own in found.models.items()
    }
    click.echo()
    screen.say_table(side_by_side(named), right=range(1, 6))
    click.echo()
    if found.positive:
        screen.say(f"Average precision and ROC AUC are for the class {found.positive}.")
    for name, features in found.absent_features.items():
        if features:
            absent = ", ".join(features[:10]) + ", ..." * (len(features) > 10)
            screen.say(f"No label had these features of {name}, so check [mapping]: {absent}")
    gap = f"{abs(found.log_loss_difference):.2g} ± {found.margin:.2g}"
    if found.better:
        screen.say(f"{found.better} is better: its log loss is lower by {gap}, more than noise.")
    else:
        screen.say(f"The difference in log loss, {gap}, could be noise.")
