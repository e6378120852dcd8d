"""`streamnb check`."""

import click

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.errors import ServiceError
from streamnb.settings import Settings

_LIMIT = "About how many of each topic's latest records to try."
_FAULTS = "gone_missing", "labels_stopped", "split_keys", "twin_classes", "unlike_ids"


@click.command()
@flags.with_settings(*flags.KAFKA, "partition_by", "model", "past", *flags.MODEL)
@click.option("--limit", type=click.IntRange(1), default=1000, show_default=True, help=_LIMIT)
@flags.as_json
def check(settings: Settings, limit: int, as_json: bool) -> None:
    """Try the settings on live records, committing nothing.

    Exits 1 if any would be refused, features have gone missing, or labels stop or do not fit.
    """
    from streamnb.service.admin.check import Checker

    with remote(settings, under_job=True) as service:
        report = Checker(service).check(limit)
    if as_json:
        screen.say_json({"topics": report})
    for it in () if as_json else report:
        accepted = f"{it.accepted:,} of {it.records:,} records accepted"
        screen.say(f"{it.topic}: {accepted if it.exists else 'does not exist'}")
        for reason, refusal in it.refused.items():
            screen.say(f"  refused: {refusal.records:,} for {reason}, such as {refusal.example}")
        for title, text in (
            ("labels", screen.ranked(it.labels)),
            ("missing features", screen.ranked(it.missing)),
            ("features that the model does not know", screen.ranked(it.unknown)),
            *(("warning", finding.message) for finding in it.health),
            ("without an id", it.without_id and f"{it.without_id:,}"),
            ("null, and so skipped", it.null and f"{it.null:,}"),
        ):
            if text:
                screen.say(f"  {title}: {text}")
    if not any(findings.records for findings in report):
        raise ServiceError("there are no records to try; check --name and the topics' names")
    if refused := sum(each.records for findings in report for each in findings.refused.values()):
        raise ServiceError(f"{refused} of the records would be refused")
    for finding in (it for findings in report for it in findings.health):
        if finding.reason in _FAULTS:
            raise ServiceError(finding.message)
