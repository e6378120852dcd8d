"""What settings may add to a model's job, and what they may not change."""

import msgspec
import numpy as np
import pytest

from streamnb.configuration import load_settings
from streamnb.errors import SettingsError
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.settings import Settings

COUNT = {"statistic": "count", "by": "card", "half_life": "1h"}
GAP = {"statistic": "since_last", "by": "card"}
JOB = {
    "window": "30d",
    "default_label": "fine",
    "mapping": {"id": "ref", "features": ".", "named": {"amount": "payment.amount"}},
    "history": {"time": "time", "drop": ["card"], "features": {"recent": COUNT, "gap": GAP}},
}
LEARNED = ["time", "amount", "country", "recent", "gap"]


def settings(**keys):
    return msgspec.convert(keys, Settings)


def under(stored=JOB, **given):
    return settings(**given).under(settings(**stored).stored(), LEARNED)


def features(chosen, event):
    found = Mapper(chosen.mapping).event(event).features
    return {name: value for name, value in found.items() if value is not None}


@pytest.mark.parametrize(
    "given",
    [{}, JOB, {"history": {"time": "time", "features": {"recent": COUNT | {"half_life": "60m"}}}}],
    ids=["no settings", "the same", "an older table"],
)
def test_the_models_job_stands_unless_something_is_added(given):
    assert under(**given).stored() == settings(**JOB).stored()


def test_a_history_feature_may_be_added():
    added = under(history={"features": {"ever": {"statistic": "count", "by": "country"}}}).history
    assert (list(added.features), added.time) == (["recent", "gap", "ever"], "time")


def test_a_renamed_field_is_read_under_either_name():
    renamed = under(mapping={"features": ".", "named": {"country": ["land", "country"]}})
    assert features(renamed, {"ref": 1, "land": "NL"}) == {"country": "NL"}
    assert features(renamed, {"country": "BR", "payment": {"amount": 5}}) == {
        "country": "BR",
        "amount": 5,
    }


def test_a_model_of_a_plain_table_takes_any_mapping():
    mapped = under({"window": "2d"}, mapping={"features": {"amount": "payment.total"}})
    assert features(mapped, {"payment": {"total": 5}, "other": 1}) == {"amount": 5}


def test_a_rule_that_is_asked_for_wins_even_at_its_default():
    stored = settings(**JOB).stored()
    assert load_settings(None, {}, {"window": "1d"}).under(stored).window == "1d"
    assert load_settings(None, {}, {}).under(stored).window == "30d"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            {"history": {"features": {"recent": COUNT | {"by": "shop"}}}},
            """'recent' was learned as .*by = ."card".* is now .*by = ."shop".""",
        ),
        ({"history": {"features": {"country": GAP}}}, "'country' was learned as a field"),
        ({"history": {"time": "sent", "features": {"gap": GAP}}}, "was 'time', and is now 'sent'"),
        (
            {"mapping": {"named": {"amount": "payment.fee"}}},
            "from 'payment.amount', and is now read from 'payment.fee'",
        ),
        ({"mapping": {"named": {"country": "city"}}}, "'country' was learned from 'country'"),
    ],
)
def test_another_meaning_is_refused_by_name(given, words):
    with pytest.raises(SettingsError, match=words):
        under(**given)


@pytest.mark.parametrize("mapping", [{}, {"features": "."}, {"features": {"x": "x"}}])
def test_the_id_may_be_a_key_and_is_still_kept_from_the_model(mapping):
    keyed = settings(mapping=mapping, history={"features": {"n": COUNT | {"by": "id"}}})
    assert features(keyed, {"id": "a", "features": {}})["id"] == "a"
    assert keyed.history.drop == ("id",)


def test_a_path_passes_over_nan_and_reaches_into_tuples_and_arrays():
    mapper = Mapper(FieldMap(features={"x": ("new", "old[0]")}))
    for old in ([3.0], (3.0,), np.array([3.0])):
        assert mapper.event({"new": np.nan, "old": old}).features == {"x": 3.0}


def laid_over(stored, **given):
    return load_settings(None, {}, given).under(settings(**stored).stored(), LEARNED)


def test_a_key_of_a_table_wins_even_at_its_default_but_an_empty_list_takes_nothing_away():
    stored = JOB | {"history": JOB["history"] | {"max_keys": 40, "time_format": "seconds"}}
    history = {"time": "time", "max_keys": 10_000_000, "drop": [], "features": {"gap": GAP}}
    found = laid_over(stored, history=history, mapping={"id": "id", "features": "."})
    assert (found.mapping.id, found.history.max_keys) == ("id", 10_000_000)
    assert (found.history.drop, found.history.time_format) == (("card",), "seconds")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"id": "ref"}, ("ref", False, "fraud")),
        ({"label": "label"}, ("id", True, None)),
        ({"weight": "w"}, ("id", True, "fraud")),
    ],
)
def test_the_labels_table_keeps_what_no_new_path_replaces(given, expected):
    stored = {"mapping": {"labels": {"id_from_key": True, "constant": "fraud"}}}
    found = laid_over(stored, mapping={"labels": given}).mapping.labels
    assert (found.id, found.id_from_key, found.constant) == expected


def test_a_table_that_says_nothing_of_expire_leaves_it():
    stored = JOB | {"history": JOB["history"] | {"expire": "400d"}}
    found = laid_over(stored, history={"features": {"gap": GAP}})
    assert found.history.expire == 400 * 86_400


def test_an_id_may_be_one_of_numpys_integers():
    found = Mapper(FieldMap()).event({"id": np.int64(3), "features": {"x": 1}}).id
    assert (found, type(found)) == (3, int)
