"""The S3 backend. Credentials, region and endpoint are resolved as in the AWS CLI."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from vidground.storage.backends.base import ObjectInfo
from vidground.storage.errors import StoreError

CONCURRENT_REQUESTS = 32
# obstore stops at whichever limit it reaches first. Its default of 10 retries lasts a few seconds.
RETRY_CONFIG: Any = {"retry_timeout": timedelta(minutes=1), "max_retries": 100_000}

_CONNECTION_ERROR_MARKER = "kind: Connect,"  # obstore has no exception type for these
_DEFAULT_HINT = "Check the URL, AWS_REGION and AWS_ENDPOINT_URL."
_HINTS_BY_PATTERN = {  # matched in order against obstore's error message
    "ExpiredToken|TokenRefreshRequired": "Renew the credentials, as with `aws sso login`.",
    "RequestTimeTooSkewed": "Correct this machine's clock.",
    "InvalidCertificate": "If the server has a private CA, set AWS_CA_BUNDLE to its certificate.",
    "root_certificate": "Check AWS_CA_BUNDLE, or the profile's ca_bundle.",
    r"status code: (429|5\d\d)": "Run again later, or with fewer concurrent jobs.",
}


@cache
def _get_runtime_process_id() -> int:
    """The first process to use obstore. Its forks lack the runtime's threads, and would hang."""
    return os.getpid()


@dataclass(frozen=True)
class S3Backend:
    location: str

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return S3Backend, (self.location,)

    @cached_property
    def _bucket(self) -> S3Store:
        name, _, prefix = self.location.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise StoreError(f"{self.location!r} has no valid bucket name. Use s3://BUCKET/PATH.")
        config = {"prefix": prefix or None, **_resolve_client_config(self.location)}
        # A wrong endpoint or certificate fails here within seconds, not after the retry timeout.
        try:
            S3Store(name, retry_config=RETRY_CONFIG | {"max_retries": 10}, **config).head("-")
        except (BaseError, FileNotFoundError) as error:
            if _CONNECTION_ERROR_MARKER in str(error):
                raise
        return S3Store(name, retry_config=RETRY_CONFIG, **config)

    @contextmanager
    def _translate_errors(self, operation: str, key: str) -> Iterator[S3Store]:
        if _get_runtime_process_id() != os.getpid():
            raise StoreError(
                f"Cannot {operation} {self.location}/{key} in a forked process, which can only "
                "read entries. Use the start method forkserver or spawn."
            )
        try:
            yield self._bucket
        except (BaseError, OSError, ValueError) as error:
            raise StoreError(
                f"Cannot {operation} {self.location}/{key}: {_describe_error(error)}"
            ) from error

    def get(self, key: str) -> bytes | None:
        if _get_runtime_process_id() != os.getpid():
            return _get_with_boto3(self.location, key)
        with self._translate_errors("read", key) as bucket:
            try:
                return bytes(bucket.get(key).bytes())
            except FileNotFoundError:
                return None

    def put(self, key: str, data: bytes) -> None:
        with self._translate_errors("write", key) as bucket:
            bucket.put(key, data, use_multipart=False)

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key) as bucket, suppress(FileNotFoundError):
            bucket.delete(key)

    def exists(self, key: str) -> bool:
        with self._translate_errors("read", key) as bucket:
            try:
                bucket.head(key)
            except FileNotFoundError:
                return False
            except BaseError:  # a response to HEAD has no body, so only GET gives the cause
                return self.get(key) is not None
            return True

    def list_directories(self, prefix: str) -> list[str]:
        with self._translate_errors("list", prefix) as bucket:
            prefixes = bucket.list_with_delimiter(prefix or None)["common_prefixes"]
            return sorted(directory.rpartition("/")[2] for directory in prefixes)

    def walk(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._translate_errors("list", prefix) as bucket:
            for page in bucket.list(prefix or None, chunk_size=1000):
                for item in page:
                    key, size_bytes = item["path"], item["size"]
                    # obstore lists the directory marker `a/` as an empty object `a`.
                    if size_bytes or (key and self.exists(key)):
                        yield ObjectInfo(key, size_bytes, item["last_modified"].timestamp())

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, items))


def _describe_error(error: Exception) -> str:
    """Return the cause and a hint. obstore's message is one line, followed by a debug dump."""
    text, hint = str(error), _DEFAULT_HINT
    reason = text.partition("\n")[0].rstrip(".: ")
    if server_message := re.search("<Message>(.*?)</Message>", text):
        code = re.search("<Code>(.*?)</Code>", text)
        reason = server_message[1].rstrip(".") + (f" ({code[1]})" if code else "")
    elif _CONNECTION_ERROR_MARKER in text:
        cause = re.search(r'(InvalidCertificate)\(\s*(\w+)|(?:message|error): "(.*?)"', text)
        endpoint = re.search(r"https?://[^/\s]+", text)
        reason = f"cannot connect to {endpoint[0] if endpoint else 'the server'}"
        reason += f" ({': '.join(filter(None, cause.groups()))})" if cause else ""
    if isinstance(error, PermissionDeniedError | UnauthenticatedError):
        reason = f"access is denied: {reason}"
        hint = "Check the credentials and their permissions."
    hint = next((h for pattern, h in _HINTS_BY_PATTERN.items() if re.search(pattern, text)), hint)
    return f"{reason}. {hint}"


def _create_session() -> tuple[Any, str | None]:
    """Return a boto3 session, and the path of its CA bundle."""
    import boto3
    import botocore.session

    botocore_session = botocore.session.get_session()
    if region := os.environ.get("AWS_REGION"):  # unlike the AWS CLI, botocore ignores it
        botocore_session.set_config_variable("region", region)
    # Outside EC2, the instance metadata request is unnecessary and blocks until its timeout.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        botocore_session.get_component("credential_provider").remove("iam-role")
    ca_bundle = botocore_session.get_config_variable("ca_bundle")
    return boto3.Session(botocore_session=botocore_session), ca_bundle


@cache
def _get_boto3_client(process_id: int) -> Any:
    """A client for each process, since a fork must not share its parent's connections."""
    return _create_session()[0].client("s3")


def _get_with_boto3(location: str, key: str) -> bytes | None:
    """Read an object in a forked process, such as a DataLoader worker."""
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, object_key = f"{location}/{key}".removeprefix("s3://").partition("/")
    try:
        response = _get_boto3_client(os.getpid()).get_object(Bucket=bucket, Key=object_key)
        return bytes(response["Body"].read())
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
            return None
        raise StoreError(f"Cannot read {location}/{key}: {error}") from error


def _resolve_client_config(location: str) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session, ca_bundle = _create_session()
        client_options: dict[str, Any] = {"allow_http": True, "timeout": timedelta(minutes=5)}
        if ca_bundle:
            client_options["root_certificate"] = Path(ca_bundle).expanduser().read_bytes()
        if (credentials := session.get_credentials()) is None:
            raise StoreError(
                f"There are no credentials for {location}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or AWS_EC2_METADATA_DISABLED=false for an EC2 role."
            )
        credentials.get_frozen_credentials()  # an expired login raises here, with its reason
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise StoreError(f"Cannot use the AWS settings for {location}: {error}") from error
    # botocore refreshes credentials 10 minutes before expiry, so the TTL must be shorter.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
    is_aws = endpoint.endswith(".amazonaws.com") and ".vpce." not in endpoint
    config = {"credential_provider": provider, "client_options": client_options}
    return config | ({} if is_aws else {"endpoint": endpoint})
