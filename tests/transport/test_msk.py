"""With a stand-in for botocore, since the real one would look for this machine's credentials."""

import json
import sys
from types import SimpleNamespace

import pytest
from kafka.net.sasl import get_sasl_mechanism

from streamnb import SettingsError
from streamnb.transport.client import ClientSettings

IAM = {"security_protocol": "SASL_SSL", "sasl_mechanism": "AWS_MSK_IAM"}


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    keys = SimpleNamespace(access_key="KEY", secret_key="s3cret", token=None)
    aws = SimpleNamespace(
        region="eu-west-1", credentials=SimpleNamespace(get_frozen_credentials=lambda: keys)
    )
    session = SimpleNamespace(
        get_config_variable=lambda name: getattr(aws, name), get_credentials=lambda: aws.credentials
    )
    for name, module in {
        "botocore": SimpleNamespace(),
        "botocore.session": SimpleNamespace(Session=lambda: session),
        "botocore.exceptions": SimpleNamespace(BotoCoreError=OSError, ClientError=OSError),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    return aws


def test_the_settings_make_the_client_sign_its_first_message():
    class Client(dict):
        DEFAULT_CONFIG = IAM

    config = ClientSettings("127.0.0.1:1", IAM).open(Client)
    message = get_sasl_mechanism(config["sasl_mechanism"])(host="broker", **config).auth_bytes()
    credential = json.loads(message)["x-amz-credential"]
    assert credential.startswith("KEY/")
    assert credential.endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert b"s3cret" not in message


@pytest.mark.parametrize("missing", ["region", "credentials"])
def test_what_is_missing_is_named(aws, missing):
    setattr(aws, missing, None)
    with pytest.raises(SettingsError, match=missing):
        ClientSettings("127.0.0.1:1", IAM)


def test_it_needs_tls_and_the_extra(monkeypatch):
    with pytest.raises(SettingsError, match="SASL_SSL"):
        ClientSettings("127.0.0.1:1", IAM | {"security_protocol": "SASL_PLAINTEXT"})
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(SettingsError, match=r"streamnb\[msk\]"):
        ClientSettings("127.0.0.1:1", IAM)
