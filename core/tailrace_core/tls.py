"""The certificates that a process serves and calls with.

Invariant: where TLS is asked for, a missing or unusable file is an error, never plain text.
"""

import ssl
from pathlib import Path

import grpc

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError
from tailrace_core.options import Option

_PURPOSES = {
    options.TLS_CERTIFICATE: "this process's certificate",
    options.TLS_KEY: "the certificate's private key",
    options.TLS_CA: "the authority that signs the cluster's certificates",
}


class Tls:
    """Files are read at each use, so new connections and slots pick up renewed ones."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._mutual = config[options.TLS_MUTUAL]
        self.server_name = config[options.TLS_SERVER_NAME]

    @classmethod
    def of(cls, config: Config) -> Tls | None:
        switches = (options.TLS_ENABLED, options.TLS_REST_ENABLED, options.TLS_MUTUAL)
        return cls(config) if any(config[switch] for switch in switches) else None

    def server_context(self) -> ssl.SSLContext:
        """For a server that is not gRPC. Making it checks every file that a server needs."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=self._authority())
        self._load_identity(context)
        if self._mutual:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def server_credentials(self) -> grpc.ServerCredentials:
        authority = self._authority()
        return grpc.ssl_server_credentials(
            [self._identity()],
            authority.encode() if authority and self._mutual else None,
            require_client_auth=self._mutual,
        )

    def channel_credentials(self) -> grpc.ChannelCredentials:
        authority = self._authority()
        identity = self._identity() if self._mutual else (None, None)
        return grpc.ssl_channel_credentials(authority.encode() if authority else None, *identity)

    def _authority(self) -> str | None:
        """None for the public ones, which must never decide who may call."""
        if options.TLS_CA not in self._config and not self._mutual:
            return None
        path = self._path(options.TLS_CA)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except OSError as error:
            raise ConfigError(
                f"Cannot use {path} ({error.strerror}). {options.TLS_CA.key} must be a PEM file."
            ) from None
        return path.read_text("ascii", errors="ignore")

    def _identity(self) -> tuple[bytes, bytes]:
        # gRPC would take files that do not fit, and later fail to bind or connect with no reason.
        self._load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        key, certificate = self._path(options.TLS_KEY), self._path(options.TLS_CERTIFICATE)
        return key.read_bytes(), certificate.read_bytes()

    def _load_identity(self, context: ssl.SSLContext) -> None:
        certificate, key = self._path(options.TLS_CERTIFICATE), self._path(options.TLS_KEY)
        try:
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise ConfigError(
                f"Cannot use the certificate {certificate} with the key {key} ({error.strerror}). "
                "They must be PEM files that belong together, and the key must have no password."
            ) from None

    def _path(self, option: Option[str | None]) -> Path:
        path = self._config[option]
        if path is None:
            raise ConfigError(
                f"TLS is on, so set {option.key} to a PEM file with {_PURPOSES[option]}. Java "
                "keystores are not read."
            )
        return Path(path)
