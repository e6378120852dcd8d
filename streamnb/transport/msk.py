"""Amazon MSK's IAM. kafka-python signs with botocore's credentials, but hides why it cannot."""

from collections.abc import Mapping

from streamnb.errors import SettingsError


def check(settings: Mapping[str, object]) -> None:
    needs = "sasl_mechanism AWS_MSK_IAM needs"
    if settings.get("security_protocol") != "SASL_SSL":
        raise SettingsError(f"{needs} security_protocol=SASL_SSL")
    try:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        raise SettingsError(f"{needs} botocore; run `pip install 'streamnb[msk]'`") from None
    try:
        session = Session()
        if not session.get_config_variable("region"):
            raise SettingsError(f"{needs} the cluster's region; set AWS_DEFAULT_REGION")
        if (credentials := session.get_credentials()) is None:
            raise SettingsError(f"{needs} AWS credentials, and botocore has found none")
        credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise SettingsError(f"{needs} AWS credentials: {error}") from None
