"""Learning from one topic and scoring another, on a real broker, as another client sees it."""

import json
from collections import Counter

import pytest

from streamnb import NaiveBayes, SettingsError
from tests.harness.events import events, labelled_events
from tests.harness.processes import eventually
from tests.harness.threads import trained
from tests.harness.witness import headers

GOOD = b'{"id": "good", "features": {"x0": 1.5}, "label": "mid"}'
BAD = {
    b'{"n":': "bad_json",
    b"": "bad_json",
    b"\xff": "bad_json",
    b"[]": "bad_shape",
    rb'{"id": "\ud800", "features": {"x0": 1}, "label": "\ud800"}': "bad_json",
    b"[" * 5000: "too_deep",
    b'{"features": {"x0": 1}, "label": "mid", "n": %s}' % (b"[" * 200 + b"]" * 200): "too_deep",
    b'{"features": {"x0": NaN}, "label": "mid"}': "no_features",
    b'{"features": {"x0": Infinity}, "label": "mid"}': "bad_json",
    b'{"features": {"x0": 1e999}, "label": "mid"}': "bad_json",
    b'{"features": {"x0": 1e200}, "label": "mid"}': "out_of_range",
    b'{"features": {"x0": %s}, "label": "mid"}' % (b"9" * 400): "out_of_range",
    b'{"features": {"x0": "twelve"}, "label": "mid"}': "not_a_number",
    b'{"features": {}, "label": "mid"}': "no_features",
    b'{"id": [], "features": {"x0": 1}, "label": "mid"}': "bad_id",
    GOOD + GOOD: "bad_json",
}


def test_posteriors_equal_the_librarys_and_outlive_a_restart(
    kafka, name, launch, command, tmp_path
):
    kafka.create(f"{name}.labelled")
    kafka.send(f"{name}.labelled", labelled_events(600))
    service = launch("run", "--exact")
    service.wait_for("scorer: assigned")
    queries = events(500)
    kafka.send(f"{name}.events", queries)
    first = {each["id"]: each for each in kafka.read_json(f"{name}.posteriors", 500)}

    command("model", "export", "-o", tmp_path / "model.snb")
    model = NaiveBayes.load(tmp_path / "model.snb")
    assert sum(model.class_counts.values()) == 600
    for query in queries:
        answer = first[query["id"]]
        assert list(answer) == ["id", "prediction", "posteriors", "model"]
        assert answer["posteriors"] == pytest.approx(
            model.predict_proba_one(query["features"]), abs=1e-12
        )
        assert answer["prediction"] == model.predict_one(query["features"])

    assert service.stop() == 0
    again = [query | {"id": f"again {query['id']}"} for query in queries]
    kafka.send(f"{name}.events", again)
    launch("run", "--exact")
    answers = kafka.read_json(f"{name}.posteriors", 1000)
    assert Counter(each["id"] for each in answers) == Counter(q["id"] for q in queries + again)
    for answer in answers:
        assert answer["posteriors"] == first[answer["id"].removeprefix("again ")]["posteriors"]


def test_later_labels_change_later_posteriors(kafka, name, serve):
    service, query = serve(), {"features": {"x0": 20.0, "x1": 20.0, "x2": 20.0}}
    kafka.send(f"{name}.labelled", labelled_events(300))
    service.until_served(300)
    kafka.send(f"{name}.events", [query], partition=0)
    (before,) = kafka.read_json(f"{name}.posteriors", 1)
    novel = [{"features": {"x0": 19 + n / 20, "x1": 20.0}, "label": "new"} for n in range(40)]
    kafka.send(f"{name}.labelled", novel)
    service.until_served(340)
    kafka.send(f"{name}.events", [query], partition=0)
    after = kafka.read_json(f"{name}.posteriors", 2)[1]
    assert "new" not in before["posteriors"]
    assert after["prediction"] == "new"
    assert after["model"] > before["model"]


def test_bad_records_are_dead_lettered_once_between_their_neighbours(kafka, name, serve):
    service = serve(partitions=1)
    kafka.send(f"{name}.labelled", labelled_events(200))
    service.until_served(200)
    stream = [record for bad in BAD for record in (GOOD, bad)] + [GOOD, None]
    for topic in ("labelled", "events"):
        kafka.send(f"{name}.{topic}", stream, key=b"key", headers=[("own", b"header")])
    service.until_counted(2, outcome="skipped")

    letters = kafka.read(f"{name}.dead")
    for topic, first in (("labelled", 200), ("events", 0)):
        mine = [each for each in letters if headers(each)["streamnb.topic"] == f"{name}.{topic}"]
        assert [(each.value(), headers(each)["streamnb.reason"]) for each in mine] == [*BAD.items()]
        for letter in mine:
            notes = headers(letter)
            assert (letter.key(), notes["own"], notes["streamnb.partition"]) == (
                b"key",
                "header",
                "0",
            )
            assert stream[int(notes["streamnb.offset"]) - first] == letter.value()
            assert notes["streamnb.message"]
    assert len(kafka.read(f"{name}.posteriors")) == len(BAD) + 1
    assert service.snapshot().manifest.events == 200 + len(BAD) + 1


def test_spelling_changes_nothing_and_renamed_fields_are_refused(kafka, name, serve):
    service = serve(partitions=1)
    kafka.send(f"{name}.labelled", labelled_events(200))
    clean = {"id": "e", "features": {"x0": 12.5}}
    spellings = [
        clean,
        json.dumps(clean, indent=2).encode(),
        {"id": "e", "features": {"x0": "12.5"}},
    ]
    kafka.send(f"{name}.events", [*spellings, {"features": {"renamed": 1}}])
    service.until_counted(4, role="scorer")
    assert len({message.value() for message in kafka.read(f"{name}.posteriors", 3)}) == 1
    (letter,) = kafka.read(f"{name}.dead")
    assert "'x0', 'x1', 'x2'" in headers(letter)["streamnb.message"]


def test_a_letter_too_large_for_its_topic_is_cut_and_says_so(kafka, name, serve):
    kafka.create(f"{name}.labelled", max_message_bytes=3_000_000)
    serve(role="learner")
    value = b"x" * 2_000_000
    kafka.send(f"{name}.labelled", [value], kafka.producer(**{"message.max.bytes": 3_000_000}))
    (letter,) = kafka.read(f"{name}.dead", 1)
    assert headers(letter)["streamnb.reason"] == "too_large"
    assert headers(letter)["streamnb.cut"] == "2000000"
    assert 900_000 < len(letter.value()) < 1_000_000


def test_output_keeps_the_key_trace_order_and_partition(kafka, name, serve):
    kafka.create(f"{name}.events", 5)
    kafka.create(f"{name}.posteriors", 3)
    serve(explain=2)
    kafka.send(f"{name}.labelled", labelled_events(200))
    marks = [("other", b"dropped"), ("traceparent", b"00-abc-01")]
    anonymous = [{"features": each["features"]} for each in events(50)]
    kafka.send(f"{name}.events", anonymous, partition=4, key=b"\x00key", headers=marks)
    messages = kafka.read(f"{name}.posteriors", 50)
    answers = [json.loads(message.value()) for message in messages]
    assert [each["id"] for each in answers] == [f"{name}.events:4:{n}" for n in range(50)]
    assert all(len(each["explanation"]["features"]) == 2 for each in answers)
    for message in messages:
        assert (message.partition(), message.key(), message.headers()) == (1, b"\x00key", marks[1:])


def test_every_codec_is_read_and_aborted_input_is_not(kafka, name, serve):
    service, everything = serve(role="learner"), labelled_events(1500)
    for index, codec in enumerate(("none", "gzip", "snappy", "lz4", "zstd")):
        producer = kafka.producer(**{"compression.type": codec, "transactional.id": name})
        producer.init_transactions()
        for batch, end in (
            (labelled_events(50, seed=9), producer.abort_transaction),
            (everything[300 * index : 300 * index + 300], producer.commit_transaction),
        ):
            producer.begin_transaction()
            kafka.send(f"{name}.labelled", batch, producer)
            end()
    assert service.until_learned(1500).model == trained(everything).to_bytes()


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_output_may_be_compressed(kafka, name, serve, codec):
    serve(kafka={"compression_type": codec})
    kafka.send(f"{name}.labelled", labelled_events(200))
    kafka.send(f"{name}.events", events(100))
    assert len(kafka.read_json(f"{name}.posteriors", 100)) == 100


def test_a_scorer_waits_for_a_model_that_is_fit_to_serve(kafka, name, serve, caplog):
    caplog.set_level("INFO", "streamnb")
    kafka.create(f"{name}.labelled")
    kafka.send(f"{name}.labelled", labelled_events(150, classes=["only"]))
    service = serve()
    kafka.send(f"{name}.events", events(1))
    eventually(lambda: "it needs two classes and has 1" in caplog.text)
    assert service.metrics.answer("/readyz")[2] == b"not ready: scorer\n"
    assert not kafka.read(f"{name}.posteriors")
    kafka.send(f"{name}.labelled", labelled_events(1, classes=["other"]))
    assert set(kafka.read_json(f"{name}.posteriors", 1)[0]["posteriors"]) == {"only", "other"}


def test_a_first_start_learns_its_whole_backlog_before_scoring(kafka, name, serve):
    kafka.create(f"{name}.labelled")
    kafka.create(f"{name}.events")
    kafka.send(f"{name}.labelled", labelled_events(30_000) + labelled_events(1, classes=["last"]))
    kafka.send(f"{name}.events", events(1))
    serve(publish_interval=0)
    assert "last" in kafka.read_json(f"{name}.posteriors", 1)[0]["posteriors"]


def test_a_model_file_seeds_only_an_empty_topic(kafka, name, serve, tmp_path):
    trained(labelled_events(200), density="gaussian").save(tmp_path / "first.snb")
    trained(labelled_events(999)).save(tmp_path / "second.snb")
    service = serve(role="learner", model=str(tmp_path / "first.snb"))
    kafka.send(f"{name}.labelled", labelled_events(10))
    service.until_learned(210)
    service.stop()

    with pytest.raises(SettingsError, match="setting density is 'kde', but the stored model was"):
        serve(role="learner", model_options={"density": "kde"})
    service = serve(role="learner", model=str(tmp_path / "second.snb"))
    kafka.send(f"{name}.labelled", labelled_events(1))
    assert service.until_learned(211).manifest.events == 211


def test_a_scorer_alone_serves_a_model_file_as_version_zero(kafka, name, serve, tmp_path):
    trained(labelled_events(200)).save(tmp_path / "model.snb")
    serve(role="scorer", model=str(tmp_path / "model.snb"))
    kafka.send(f"{name}.events", events(1))
    assert kafka.read_json(f"{name}.posteriors", 1)[0]["model"] == 0


def test_start_from_latest_passes_over_the_backlog(kafka, name, serve):
    kafka.create(f"{name}.events")
    kafka.send(f"{name}.events", events(10, prefix="old"))
    serve(start_from="latest")
    kafka.send(f"{name}.labelled", labelled_events(200))
    kafka.send(f"{name}.events", events(1, prefix="new"))
    assert [each["id"] for each in kafka.read_json(f"{name}.posteriors", 1)] == ["new0"]
