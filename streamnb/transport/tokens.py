"""Tokens for SASL's OAUTHBEARER. Errors are kafka-python's, which asks within a connection.

It asks for a token on each connection, and again when 85 to 95% of a session has passed.
A session ends no later than its token, so by then a token that is kept for 80% of its life is new.
"""

import base64
import math
import threading
import time
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import quote_plus, urlencode

import msgspec
import urllib3
from kafka import errors
from kafka.net.sasl.oauth import AbstractTokenProvider
from msgspec import Meta, Struct

from streamnb.errors import SettingsError

# As librdkafka names them.
SETTINGS = URL, CLIENT, SECRET, SCOPE, EXTENSIONS = tuple(
    f"sasl_oauthbearer_{name}"
    for name in ("token_endpoint_url", "client_id", "client_secret", "scope", "extensions")
)
_NEEDS = "sasl_mechanism AWS_MSK_IAM needs"
_KEPT_SHARE, _SIGNED_SECONDS = 0.8, 900
_SECONDS = 3.0  # The wait holds up a client's heartbeats, so it must be well within a session.


class _Grant(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
    expires_in: float = 0  # A token of unknown life is used once.


class _Denial(Struct):
    error: Annotated[str, Meta(pattern=r"^[a-z_]{1,40}\Z")]  # Free text might repeat the secret.


class ClientCredentials(AbstractTokenProvider):  # type: ignore[misc]
    """OAuth's client credentials grant (RFC 6749, section 4.4)."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        for name in sorted({URL, CLIENT, SECRET} - settings.keys()):
            raise SettingsError(f"sasl_mechanism OAUTHBEARER needs {name}")
        self._url = settings[URL]
        if not self._url.startswith(("https://", "http://")) or "@" in self._url:
            raise SettingsError(f"{URL} must start with https:// or http://, and hold no @")
        pairs = [each.partition("=") for each in settings.get(EXTENSIONS, "").split(",") if each]
        if not all(equals for _, equals, _ in pairs):
            raise SettingsError(f"{EXTENSIONS} takes KEY=VALUE[,KEY=VALUE]")
        self._extensions = {key.strip(): value.strip() for key, _, value in pairs}
        self._headers = urllib3.make_headers(
            basic_auth=f"{quote_plus(settings[CLIENT])}:{quote_plus(settings[SECRET])}"
        ) | {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        scope = {"scope": settings[SCOPE]} if SCOPE in settings else {}
        self._form = urlencode({"grant_type": "client_credentials"} | scope)
        self._lock = threading.Lock()
        self._token, self._renewal, self._expiry = "", -math.inf, -math.inf

    def token(self) -> str:
        with self._lock:
            if (now := time.time()) >= self._renewal:
                try:
                    grant = self._request()
                except errors.KafkaError:
                    if time.time() >= self._expiry:
                        raise
                    self._renewal = (time.time() + self._expiry) / 2  # Each try may block a client.
                else:
                    self._token, self._expiry = grant.access_token, now + grant.expires_in
                    self._renewal = now + _KEPT_SHARE * grant.expires_in
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def _request(self) -> _Grant:
        try:
            with urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(_SECONDS)) as pool:
                reply = pool.request("POST", self._url, body=self._form, headers=self._headers)
        except urllib3.exceptions.HTTPError as error:
            raise errors.KafkaConnectionError(f"no answer from the token server: {error}") from None
        answer = f"the token server answered {reply.status}"
        try:
            if reply.status == 200:
                return msgspec.json.decode(reply.data, type=_Grant, strict=False)
            answer += f" ({msgspec.json.decode(reply.data, type=_Denial).error})"
        except (msgspec.DecodeError, UnicodeDecodeError):
            answer += ", with no token"
        # Only these are refusals (RFC 6749, section 5.2). A proxy may answer 404, or with a page.
        if reply.status in (400, 401, 403):
            raise errors.SaslAuthenticationFailedError(answer)
        raise errors.KafkaConnectionError(answer)


class SignedTokens(AbstractTokenProvider):  # type: ignore[misc]
    """Amazon MSK's IAM. The token is a signed URL, as AWS's own signers make it.

    kafka-python's `AWS_MSK_IAM` fetches new credentials within each connection, which blocks its
    client and gives an assumed role a new name. Here botocore keeps them until it must renew them.
    """

    def __init__(self, settings: Mapping[str, object]) -> None:
        if settings.get("security_protocol") != "SASL_SSL":
            raise SettingsError(f"{_NEEDS} security_protocol=SASL_SSL")
        try:
            from botocore.exceptions import BotoCoreError, ClientError
            from botocore.session import Session
        except ImportError:
            raise SettingsError(f"{_NEEDS} botocore; run `pip install 'streamnb[msk]'`") from None
        try:
            session = Session()
            self._region = session.get_config_variable("region")
            if not self._region:
                raise SettingsError(f"{_NEEDS} the cluster's region; set AWS_DEFAULT_REGION")
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise SettingsError(f"{_NEEDS} AWS credentials, and botocore has found none")
            self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise SettingsError(f"{_NEEDS} AWS credentials: {error}") from None

    def token(self) -> str:
        from botocore.auth import SigV4QueryAuth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            keys = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise errors.KafkaConnectionError(f"cannot renew AWS credentials: {error}") from None
        url = f"https://kafka.{self._region}.amazonaws.com/?Action=kafka-cluster%3AConnect"
        request = AWSRequest("GET", url)  # It is signed, and never sent.
        SigV4QueryAuth(keys, "kafka-cluster", self._region, _SIGNED_SECONDS).add_auth(request)
        signed = f"{request.url}&User-Agent=streamnb"
        return base64.urlsafe_b64encode(signed.encode()).decode().rstrip("=")
