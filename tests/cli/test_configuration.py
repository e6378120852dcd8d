import pytest

from streamnb import SettingsError
from streamnb.configuration import load_settings
from streamnb.transport.client import ClientSettings
from tests.harness.commands import invoke
from tests.transport.test_client import Recorder


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "streamnb.toml").write_text(text)
        return tmp_path / "streamnb.toml"

    return write


def test_flags_override_variables_which_override_the_file(toml):
    config = toml('name = "file"\nmin_labels = 1\nexplain = 1\n[kafka]\na = 1\nb = 1\nc = 1')
    variables = {"STREAMNB_MIN_LABELS": "2", "STREAMNB_EXPLAIN": "2"}
    variables |= {"STREAMNB_KAFKA_B": "2", "STREAMNB_KAFKA_C": "2"}
    settings = load_settings(config, variables, {"explain": "3", "name": None, "kafka": ("c=3",)})
    assert (settings.name, settings.min_labels, settings.explain) == ("file", 2, 3)
    assert settings.kafka == {"a": 1, "b": "2", "c": "3"}


def test_join_takes_the_flags_that_tell_a_joiner_where_to_start():
    assert {"--model", "--start-from"} <= {*invoke("join", "--help").out.split()}


def test_model_options_read_the_same_from_flags_and_the_file(toml):
    config = toml(
        'bandwidth = 0.5\nclasses = ["a", "b"]\npriors = { a = 0.9, b = 0.1 }\n'
        'costs = { a = { b = 5 } }\nfeatures = { x = "kde" }\ncalibrate = false'
    )
    flags = {"bandwidth": "0.5", "classes": "a,b", "priors": "a=0.9,b=0.1", "features": "x=kde"}
    flags |= {"costs": '{"a": {"b": 5}}', "calibrate": False}
    assert load_settings(None, {}, flags) == load_settings(config, {}, {})
    assert load_settings(None, {}, flags).model_options.keys() == flags.keys()


def test_a_token_loses_the_newline_of_the_file_that_it_came_from():
    assert load_settings(None, {"STREAMNB_HTTP_TOKEN": "s3cret\n"}, {}).http_token == "s3cret"


def test_a_client_setting_is_overridden_however_it_is_spelled(toml):
    file, variables = toml('kafka = { "linger.ms" = 5 }'), {"STREAMNB_KAFKA_LINGER_MS": "7"}
    chosen = load_settings(file, variables, {"kafka": ["linger.ms=9"]}).kafka
    assert ClientSettings("127.0.0.1:1", chosen).open(Recorder)["linger_ms"] == 9


@pytest.mark.parametrize("text", ["a,b", '["a", "b"]'])
def test_a_list_in_a_variable_may_be_json(text):
    assert load_settings(None, {"STREAMNB_CLASSES": text}, {}).options.classes == ("a", "b")


def test_the_variables_of_a_kubernetes_service_are_not_settings():
    variables = {"STREAMNB_SERVICE_HOST": "10.0.0.1", "STREAMNB_KAFKA_PORT_80_TCP": "x"}
    assert load_settings(None, variables, {}) == load_settings(None, {}, {})


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ("min_label = 1", {}, "unknown key 'min_label' .* did you mean 'min_labels'"),
        ("", {"STREAMNB_BOOTSTRAPS": "x"}, "unknown variable STREAMNB_BOOTSTRAPS"),
        ("", {"STREAMNB_HTTP_TOKEN": "\n"}, "STREAMNB_HTTP_TOKEN is empty"),
        ("", {"STREAMNB_HISTORY_SECRET": ""}, "STREAMNB_HISTORY_SECRET is empty"),
        ('champion = "streamnb"', {}, "champion must be another name"),
        ("[mapping]\nfeature = 'a'", {}, "mapping.*unknown field `feature`"),
        ("[mapping]\nid = 'a..b'", {}, "'a..b' is not a path"),
        ('role = "chief"', {}, "setting role: .* choose from all, both, enricher, joiner"),
        ('window = "soon"', {}, "window must be a duration"),
        ('name = "a b"', {}, "setting name"),
        ('dead_topic = "streamnb.events"', {}, "set for two purposes"),
        ("name = ", {}, "must be TOML"),
    ],
)
def test_a_bad_setting_is_refused_by_name(toml, text, variables, cause):
    with pytest.raises(SettingsError, match=cause):
        load_settings(toml(text), variables, {})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "no broker is set"),
        (("-b", "127.0.0.1:1", "-X", "hunter2"), "-X takes KEY=VALUE"),
        (("-b", "127.0.0.1:1", "-X", "linger_ms=hunter2"), "must be a whole number"),
        (("-b", "127.0.0.1:1", "-X", "sasl.password=hunter2"), "no setting 'sasl.password'"),
        (("-b", "127.0.0.1:1", "-X", "acks=hunter2"), "cannot change"),
        (("-b", "127.0.0.1:1", "-X", "sasl_mechanism=PLAIN"), "needs security_protocol"),
        (
            ("-b", "127.0.0.1:1", "-Xsasl_mechanism=PLAIN", "-Xsecurity_protocol=SASL_SSL"),
            "needs sasl_plain_password",
        ),
        (("-b", "127.0.0.1:1", "--http", "8080"), "http must be HOST:PORT"),
    ],
)
def test_bad_usage_exits_with_2_and_shows_no_secret(flags, cause):
    code, _, said = invoke("run", *flags)
    assert (code, cause in said, "hunter2" in said) == (2, True, False), said
