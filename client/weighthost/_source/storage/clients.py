"""obstore's client for an address, with the credentials that the caller's other tools would use."""

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore import store

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Credential

RETRIES: "RetryConfig" = {
    "max_retries": 8,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {"max_backoff": timedelta(seconds=5)},
}
_FIRST_PAUSE_SECONDS = 0.1

# A slow link is no fault, but a silent one is.
SILENCE = timedelta(seconds=30)
_PATIENCE: "ClientConfig" = {"timeout": timedelta(hours=1), "read_timeout": SILENCE}

# The Azure CLI's variables, and the fields of its connection strings, by obstore's names.
_AZURE_VARIABLES = {
    "AZURE_STORAGE_ACCOUNT": "account_name",
    "AZURE_STORAGE_KEY": "account_key",
    "AZURE_STORAGE_SERVICE_ENDPOINT": "endpoint",
}
_AZURE_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def for_bucket(scheme: str, bucket: str) -> store.ObjectStore:
    # An endpoint is without TLS only where the caller has said so.
    options: ClientConfig = {**_PATIENCE, "allow_http": True}
    if scheme == "s3":
        return _s3(bucket, options)
    if scheme == "gs":
        return store.GCSStore(bucket, client_options=options, retry_config=RETRIES)
    return store.AzureStore(bucket, client_options=options, retry_config=RETRIES, **_azure())


def _s3(bucket: str, options: "ClientConfig") -> store.S3Store:
    """obstore reads no profiles, so botocore finds the credentials, as for the AWS CLI."""
    import botocore.configprovider
    import botocore.regions
    import botocore.session

    session = botocore.session.get_session()
    endpoint = botocore.configprovider.ConfiguredEndpointProvider(
        session.full_config, session.get_scoped_config(), "s3"
    ).provide()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    if region and not endpoint:  # obstore would look for a region of China in the public cloud.
        regions = botocore.regions.EndpointResolver(session.get_data("endpoints"))
        known = regions.construct_endpoint("s3", region)
        if known and known["dnsSuffix"] != "amazonaws.com":
            endpoint = f"https://{known['hostname']}"
    config: dict[str, Any] = {k: v for k, v in (("endpoint", endpoint), ("region", region)) if v}
    if authorities := session.get_config_variable("ca_bundle"):
        options["root_certificate"] = Path(authorities).expanduser().read_bytes()
    if (credentials := session.get_credentials()) is None:
        config["skip_signature"] = True
    else:
        credentials.get_frozen_credentials()  # An expired login is told now, in botocore's words.

        def current() -> "S3Credential":
            key, secret, token, *_ = credentials.get_frozen_credentials()
            # obstore asks again five minutes before this, and botocore renews ten minutes early.
            until = datetime.now(UTC) + timedelta(minutes=8)
            return {
                "access_key_id": key,
                "secret_access_key": secret,
                "token": token,
                "expires_at": until,
            }

        config["credential_provider"] = current
    return store.S3Store(bucket, client_options=options, retry_config=RETRIES, **config)


def _azure() -> dict[str, Any]:
    """What obstore does not read from the environment by itself."""
    found = {key: os.environ[name] for name, key in _AZURE_VARIABLES.items() if os.getenv(name)}
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    pairs = (part.strip().partition("=") for part in parts)
    fields = {name.lower(): value for name, _, value in pairs}
    account = fields.get("accountname") or found.get("account_name")
    if suffix := fields.get("endpointsuffix"):  # Without it, obstore would ask the public cloud.
        protocol = fields.get("defaultendpointsprotocol", "https")
        found["endpoint"] = f"{protocol}://{account}.blob.{suffix}"
    return found | {key: fields[name] for name, key in _AZURE_FIELDS.items() if name in fields}


def for_web(url: str, headers: dict[str, str]) -> store.HTTPStore:
    """A client that adds an object's key to the URL's path, and keeps the URL's query."""
    options: ClientConfig = {**_PATIENCE, "allow_http": url.startswith("http:")}
    options["default_headers"] = headers
    return store.HTTPStore(url, client_options=options, retry_config=RETRIES)


def attempts() -> Iterator[bool]:
    """For what obstore does not try again by itself. Pauses, and yields whether it is the last."""
    end = time.monotonic() + RETRIES["retry_timeout"].total_seconds()
    longest = RETRIES["backoff"]["max_backoff"].total_seconds()
    for count in range(RETRIES["max_retries"]):
        yield time.monotonic() > end
        time.sleep(min(_FIRST_PAUSE_SECONDS * 2**count, longest))
    yield True
