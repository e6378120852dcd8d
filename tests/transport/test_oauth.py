from types import SimpleNamespace

import pytest
from kafka import errors

from streamnb import SettingsError
from streamnb.transport import tokens
from streamnb.transport.client import ClientSettings
from tests.harness.tokens import TokenServer

SECRET = "a:b &c+é"


@pytest.mark.parametrize(
    ("status", "error"),
    [
        *((status, errors.KafkaConnectionError) for status in (503, 404, 302, 200)),
        (401, errors.SaslAuthenticationFailedError),
    ],
)
def test_a_token_is_kept_then_renewed_and_serves_until_it_expires(monkeypatch, status, error):
    now = 0
    monkeypatch.setattr(tokens, "time", SimpleNamespace(time=lambda: now))
    with TokenServer("ann", SECRET, seconds=100) as server:
        given = {tokens.URL: server.url, tokens.CLIENT: "ann", tokens.SECRET: SECRET}
        provider = tokens.ClientCredentials(
            given | {tokens.SCOPE: "a b", tokens.EXTENSIONS: "logicalCluster=c1, pool=p=1"}
        )
        first, now = provider.token(), 79
        assert [provider.token()] == [first] == server.issued
        now = 81
        second = provider.token()
        assert [first, second] == server.issued
        server.outage, now = status, 162
        assert {provider.token() for _ in range(5)} == {second}
        now = 180
        assert (provider.token(), len(server.forms)) == (second, 4)
        now = 182
        with pytest.raises(error, match=str(status)):
            provider.token()
    assert server.forms[0] == {"grant_type": "client_credentials", "scope": "a b"}
    assert provider.extensions() == {"logicalCluster": "c1", "pool": "p=1"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({tokens.SECRET: None}, f"needs {tokens.SECRET}"),
        ({tokens.URL: "127.0.0.1/token"}, "must start with https"),
        ({tokens.URL: "http://ann:s3cr#t@127.0.0.1/token"}, "hold no @$"),
        ({tokens.EXTENSIONS: "pool"}, "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(changes, cause):
    usual = {tokens.URL: "https://127.0.0.1/", tokens.CLIENT: "ann", tokens.SECRET: SECRET}
    chosen = {key: value for key, value in (usual | changes).items() if value}
    with pytest.raises(SettingsError, match=cause):
        ClientSettings(
            "127.0.0.1:1",
            chosen | {"sasl.mechanism": "OAUTHBEARER", "security.protocol": "SASL_SSL"},
        )
