"""The S3 client's settings, retries and error messages, against a mock server on loopback."""

import os
import socket
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from vidground.storage.backends import s3
from vidground.storage.errors import StoreError
from vidground.storage.store import open_store

LOCATION = "s3://bucket/store"


class MockS3Handler(BaseHTTPRequestHandler):
    """Serves `server.objects`, after one error response for each item of `server.errors`."""

    def handle_request(self):
        server, url = self.server, urlsplit(self.path)
        key = url.path.removeprefix("/bucket").removeprefix("/")
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.authorization_headers.append(self.headers["Authorization"])
        status, body = 200, b""
        if server.errors:
            status, code, message = server.errors.pop()
            body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        elif self.command == "PUT":
            server.objects[key] = request_body
        elif not key:
            body = self.list_objects(parse_qs(url.query).get("prefix", [""])[0])
        else:
            status, body = (200, server.objects[key]) if key in server.objects else (404, b"")
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = handle_request

    def list_objects(self, prefix):
        contents = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, data in self.server.objects.items()
            if key.startswith(prefix)
        )
        return f"<ListBucketResult>{contents}</ListBucketResult>".encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), MockS3Handler) as server:
        server.objects, server.errors, server.authorization_headers = {}, [], []
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    backoff = {"init_backoff": timedelta(milliseconds=2), "max_backoff": timedelta(milliseconds=5)}
    monkeypatch.setitem(s3.RETRY_CONFIG, "backoff", backoff)


@pytest.mark.parametrize("status", [429, 503])
def test_reads_writes_and_listings_are_retried_more_than_ten_times(server, status):
    backend = s3.S3Backend(LOCATION)
    for operation, expected in [
        (lambda: backend.put("key", b"data"), None),
        (lambda: backend.get("key"), b"data"),
        (lambda: [item.key for item in backend.walk("")], ["key"]),
    ]:
        server.errors = [(status, "SlowDown", "Please reduce your request rate.")] * 30
        assert operation() == expected


def test_retries_end_at_the_timeout_and_name_the_cause(server, monkeypatch):
    assert s3.RETRY_CONFIG["retry_timeout"] >= timedelta(minutes=1)
    monkeypatch.setitem(s3.RETRY_CONFIG, "retry_timeout", timedelta(seconds=0.3))
    server.errors = [(503, "SlowDown", "Please reduce your request rate.")] * 10_000
    start_seconds = time.monotonic()
    with pytest.raises(StoreError, match=r"reduce your request rate \(SlowDown\)\. Run again"):
        open_store(LOCATION)
    assert time.monotonic() - start_seconds > 0.3


@pytest.mark.parametrize(
    ("variables", "expected_region"),
    [
        ({}, "eu-west-1"),
        ({"AWS_REGION": ""}, "eu-west-1"),
        ({"AWS_DEFAULT_REGION": "eu-west-2"}, "eu-west-2"),
        ({"AWS_REGION": "eu-west-3", "AWS_DEFAULT_REGION": "eu-west-2"}, "eu-west-3"),
    ],
)
def test_region_has_the_precedence_of_the_aws_cli(
    server, monkeypatch, tmp_path, variables, expected_region
):
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    open_store(LOCATION, create=True)
    assert {header.split("/")[2] for header in server.authorization_headers} == {expected_region}


def write_certificate(path):
    """Write a self-signed certificate for 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1)
    )
    certificate = builder.add_extension(alternative_name, False).sign(key, hashes.SHA256())
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(certificate.public_bytes(pem))
    key_path = path.with_suffix(".key")
    key_path.write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))
    return path, key_path


def test_ca_bundle_comes_from_the_environment_or_the_profile(server, monkeypatch, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*write_certificate(bundle_path := tmp_path / "ca.pem"))

    def accept_tls_connection():
        connection, address = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    server.get_request = accept_tls_connection
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle_path))
    open_store(LOCATION, create=True)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(StoreError, match=r"absent\.pem"):
        open_store(LOCATION)
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(StoreError, match=r"\(InvalidCertificate: \w+\).*AWS_CA_BUNDLE"):
        open_store(LOCATION)
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {bundle_path}\n")
    open_store(LOCATION)


def test_directory_markers_are_not_listed_but_empty_objects_are(server):
    server.objects = {"store/": b"", "store/a/": b"", "store/a/b/": b""}
    backend = open_store(LOCATION, create=True).backend
    backend.put("a/empty", b"")
    assert sorted(item.key for item in backend.walk("")) == ["a/empty", "zarr.json"]
    assert [item.key for item in backend.walk("a")] == ["a/empty"]


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        ((400, "ExpiredToken", "The provided token has expired."), r"has expired.*Renew"),
        ((403, "InvalidAccessKeyId", "No such key."), r"access is denied.*InvalidAccessKeyId"),
        ((403, "RequestTimeTooSkewed", "The difference is too large."), "machine's clock"),
    ],
)
def test_error_message_names_the_cause(server, error, expected_message):
    server.errors = [error] * 100
    with pytest.raises(StoreError, match=expected_message):
        open_store(LOCATION)


def test_unreachable_endpoint_fails_before_the_retry_timeout(server, monkeypatch):
    with socket.socket() as bound_socket:  # bound but not listening, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(StoreError, match=r"cannot connect to http.*refused.*AWS_ENDPOINT_URL"):
            open_store(LOCATION)
