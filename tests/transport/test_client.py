import pytest

from streamnb import SettingsError
from streamnb.transport.client import ClientSettings


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        ("isolation_level", "is set by streamnb"),
        ("enable.auto.commit", "is set by streamnb"),
        ("sasl_plain_pasword", "did you mean 'sasl_plain_password'"),
        ("request_timeout_ms", "must be a whole number"),
        ("ssl_check_hostname", "must be true or false"),
    ],
)
def test_a_bad_client_setting_is_named_and_its_value_is_not(key, complaint):
    with pytest.raises(SettingsError, match=complaint) as raised:
        ClientSettings("127.0.0.1:1", {key: "hunter2"})
    assert "hunter2" not in str(raised.value)
