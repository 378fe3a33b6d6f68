"""The clients of S3 and Cloud Storage, with the keys that the clouds' own tools would use.

Left to themselves, clients without keys ask a metadata host for some, which off the cloud ends in
a long wait and an obscure message. So that takes the user's word, in `MACHINE_KEYS`.
"""

import functools
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from polytag.support.errors import UserError

MACHINE_KEYS = "POLYTAG_MACHINE_CREDENTIALS"
_RETRIES = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
_TIMEOUT = timedelta(minutes=2)  # Of one request.
_GOOGLE_KEYS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)


# Clients that sign nothing still get keys: Cloud Storage's ignores `skip_signature` when it writes.
_NO_S3_KEYS = {"access_key_id": "none", "secret_access_key": "none", "expires_at": None}
_NO_GOOGLE_KEYS = {"token": "none", "expires_at": None}


def _unsigned(keys: Any) -> dict[str, Any]:
    return {"skip_signature": True, "credential_provider": lambda: keys}


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _no_keys(url: str, how: str, prefix: str) -> UserError:
    return UserError(
        f"{url}: no credentials were found. {how}; or set {MACHINE_KEYS}=1 to use this cloud "
        f"machine's own, or {prefix}_SKIP_SIGNATURE=true for a public bucket"
    )


def _options(endpoint: str) -> dict[str, Any]:
    client = {"allow_http": endpoint.startswith("http://"), "timeout": _TIMEOUT}
    return {"retry_config": _RETRIES, "client_options": client}


def _s3(bucket: str) -> Any:
    import boto3
    import botocore.exceptions
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    try:
        core = botocore.session.get_session()
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        named = (*map(os.environ.get, variables), core.get_scoped_config().get("endpoint_url"))
        endpoint = next(filter(None, named), "")
        settings = _options(endpoint)
        settings.update({"endpoint": endpoint} if endpoint else {})
        if _is_on("AWS_SKIP_SIGNATURE"):
            return S3Store(bucket, **settings, **_unsigned(_NO_S3_KEYS))
        if not _is_on(MACHINE_KEYS):
            core.get_component("credential_provider").remove("iam-role")
        if core.get_credentials() is None:
            how = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            raise _no_keys(f"s3://{bucket}", how, "AWS")
        session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION"))
        # botocore hands out keys that last for at least ten minutes.
        keys = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    except botocore.exceptions.BotoCoreError as error:
        raise UserError(f"s3://{bucket}: {error}") from None
    return S3Store(bucket, credential_provider=keys, **settings)


def _cloud_storage(bucket: str) -> Any:
    from obstore.store import GCSStore

    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    endpoint = emulator or os.environ.get("GOOGLE_BASE_URL", "")
    endpoint = f"http://{endpoint}" if endpoint and "://" not in endpoint else endpoint
    settings = _options(endpoint)
    settings.update({"base_url": endpoint} if endpoint else {})
    if emulator or _is_on("GOOGLE_SKIP_SIGNATURE"):
        return GCSStore(bucket, **settings, **_unsigned(_NO_GOOGLE_KEYS))
    logged_in = (Path.home() / ".config/gcloud/application_default_credentials.json").exists()
    if not (logged_in or any(map(os.environ.get, _GOOGLE_KEYS)) or _is_on(MACHINE_KEYS)):
        how = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        raise _no_keys(f"gs://{bucket}", how, "GOOGLE")
    return GCSStore(bucket, **settings)


CLIENTS = {"s3": _s3, "gs": _cloud_storage}


@functools.cache
def client(scheme: str, bucket: str) -> Any:
    """An obstore store. It retries by itself, and must not be used in a forked process."""
    try:
        return CLIENTS[scheme](bucket)
    except ImportError:
        raise UserError(f'{scheme}:// needs an extra: pip install ".[buckets]"') from None
