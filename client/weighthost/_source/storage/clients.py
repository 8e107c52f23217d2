"""obstore's client for an address, with the credentials that the caller's other tools would use."""

import functools
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore import store

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Credential

REQUESTS_AT_ONCE = 16

RETRIES: "RetryConfig" = {
    "max_retries": 8,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {"max_backoff": timedelta(seconds=5)},
}
_FIRST_PAUSE_SECONDS = 0.1

# A slow link is no fault, but a silent one is.
SILENCE = timedelta(seconds=30)
# A bucket's endpoint is without TLS only where the caller has said so.
_OPTIONS: "ClientConfig" = {
    "timeout": timedelta(hours=1),
    "read_timeout": SILENCE,
    "allow_http": True,
}

# The Azure CLI's and obstore's variables, and the fields of connection strings, by obstore's names.
_AZURE_VARIABLES = {
    "AZURE_STORAGE_ACCOUNT": "account_name",
    "AZURE_STORAGE_KEY": "account_key",
    "AZURE_STORAGE_SAS_KEY": "sas_key",
    "AZURE_STORAGE_SAS_TOKEN": "sas_key",
    "AZURE_ENDPOINT": "endpoint",
    "AZURE_STORAGE_ENDPOINT": "endpoint",
    "AZURE_STORAGE_SERVICE_ENDPOINT": "endpoint",
}
_AZURE_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def bucket(scheme: str, name: str) -> store.ObjectStore:
    """In Google Cloud Storage or Azure."""
    if scheme == "gs":
        return store.GCSStore(name, client_options=_OPTIONS, retry_config=RETRIES)
    return store.AzureStore(name, client_options=_OPTIONS, retry_config=RETRIES, **_azure())


@functools.cache
def _service_descriptions() -> object:
    """Parsing them takes longer than finding that a source is loaded already."""
    import botocore.loaders

    return botocore.loaders.create_loader()


class S3:
    """A bucket. botocore finds its address and the credentials, as it does for the AWS CLI."""

    def __init__(self, name: str) -> None:
        import botocore.config
        import botocore.session

        self._name, session = name, botocore.session.get_session()
        session.register_component("data_loader", _service_descriptions())
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        limits = botocore.config.Config(max_pool_connections=REQUESTS_AT_ONCE)
        self._client = session.create_client("s3", region or "us-east-1", config=limits)
        self._credentials = session.get_credentials()
        options = _OPTIONS.copy()
        if authorities := session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(authorities).expanduser().read_bytes()
        if self._credentials:
            self._current_keys()  # An expired login is told now, in botocore's words.
        config: dict[str, Any] = {
            "region": self._client.meta.region_name,
            # Of obstore's two names for the endpoint, this one overrides the environment's.
            "aws_endpoint_url_s3": self._url(),
            "virtual_hosted_style_request": True,  # That is, the endpoint has the bucket in it.
            "skip_signature": not self._credentials,
            "credential_provider": self._current_keys,
        }
        self.store = store.S3Store(name, client_options=options, retry_config=RETRIES, **config)

    def _url(self) -> str:
        """Where botocore would send a request. A handler answers in the server's place."""
        from botocore.awsrequest import AWSResponse

        def answer(params: dict[str, Any], **_: object) -> tuple[object, dict[str, str]]:
            return AWSResponse(params["url"], 200, {}, None), {"Url": params["url"]}

        self._client.meta.events.register("before-call.s3.HeadBucket", answer)
        return str(self._client.head_bucket(Bucket=self._name)["Url"]).rstrip("/")

    def _current_keys(self) -> "S3Credential":
        key, secret, token, *_ = self._credentials.get_frozen_credentials()
        # obstore asks again five minutes before this, and botocore renews ten minutes early.
        until = datetime.now(UTC) + timedelta(minutes=8)
        return {
            "access_key_id": key,
            "secret_access_key": secret,
            "token": token,
            "expires_at": until,
        }

    def uploads_begun(self, key: str) -> list[datetime]:
        """When each unfinished upload to this key began, if the caller may know."""
        from botocore.exceptions import ClientError, NoCredentialsError

        try:
            # Not a whole folder's at once, since MinIO takes the prefix for a key.
            found = self._client.list_multipart_uploads(Bucket=self._name, Prefix=key)
        except (ClientError, NoCredentialsError):
            return []
        return [each["Initiated"] for each in found.get("Uploads", ()) if each["Key"] == key]


def endpoint_with_sas() -> tuple[str, str] | None:
    """The caller's own Azure endpoint and its SAS token, if requests go there with one."""
    found = _azure()
    if "endpoint" in found and "sas_key" in found and "account_key" not in found:
        return found["endpoint"], found["sas_key"]
    return None


def _azure() -> dict[str, Any]:
    """The settings in the environment. obstore finds the other kinds of credentials by itself."""
    found = {key: os.environ[name] for name, key in _AZURE_VARIABLES.items() if os.getenv(name)}
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    pairs = (part.strip().partition("=") for part in parts)
    fields = {name.lower(): value for name, _, value in pairs}
    account = fields.get("accountname") or found.get("account_name")
    if suffix := fields.get("endpointsuffix"):  # Without it, obstore would ask the public cloud.
        protocol = fields.get("defaultendpointsprotocol", "https")
        found["endpoint"] = f"{protocol}://{account}.blob.{suffix}"
    return found | {key: fields[name] for name, key in _AZURE_FIELDS.items() if name in fields}


def attempts() -> Iterator[bool]:
    """For what obstore does not try again by itself. Pauses, and yields whether it is the last."""
    end = time.monotonic() + RETRIES["retry_timeout"].total_seconds()
    longest = RETRIES["backoff"]["max_backoff"].total_seconds()
    for count in range(RETRIES["max_retries"]):
        yield time.monotonic() > end
        time.sleep(min(_FIRST_PAUSE_SECONDS * 2**count, longest))
    yield True
