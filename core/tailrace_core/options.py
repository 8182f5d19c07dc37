"""Every setting: its keys, its type and its default.

Durations are milliseconds and sizes are bytes. Invariant: docs/configuration.md lists each key
with its default, and a test checks that.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tailrace_core.errors import ConfigError
from tailrace_core.units import parse_duration_ms, parse_size


@dataclass(frozen=True, eq=False)
class Option[T]:
    key: str
    parse: Callable[[str], T]
    default: T
    aliases: tuple[str, ...] = ()
    secret: bool = False
    default_name: str = ""
    """How the default is written, where its value does not show that."""

    @property
    def default_text(self) -> str:
        if self.default_name or self.default is None:
            return self.default_name
        if isinstance(self.default, bool):
            return str(self.default).lower()
        unit = {_period: " ms", parse_duration_ms: " ms", _size: " bytes"}
        return f"{self.default}{next((u for parse, u in unit.items() if parse is self.parse), '')}"


def _choice[T](meanings: Mapping[str, T]) -> Callable[[str], T]:
    by_lower_case = {name.lower(): meaning for name, meaning in meanings.items()}

    def parse(text: str) -> T:
        if text.lower() not in by_lower_case:
            raise ConfigError(f"{text!r} is not one of {', '.join(meanings)}.")
        return by_lower_case[text.lower()]

    return parse


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 100 and least <= int(text) <= most):
            raise ConfigError(f"{text!r} is not a whole number from {least} to {most}.")
        return int(text)

    return parse


def _real(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not least <= number <= most:
            raise ConfigError(f"{text!r} is not a number from {least:g} to {most:g}.")
        return number

    return parse


def _above_zero(parse_amount: Callable[[str], int]) -> Callable[[str], int]:
    def parse(text: str) -> int:
        amount = parse_amount(text)
        if amount == 0:
            raise ConfigError("it must be more than zero.")
        return amount

    return parse


def _first_folder(text: str) -> str:
    """Flink takes a list of folders here, to spread load over disks."""
    return text.replace(":", ",").split(",")[0].strip()


def _cluster_id(text: str) -> str:
    """Flink's start with a slash. It must suit a Kubernetes name, a node and a folder."""
    if not re.fullmatch(r"/?[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", text):
        raise ConfigError(f"{text!r} is not a name of up to 63 letters, digits and hyphens.")
    return text.lstrip("/")


_boolean = _choice({"true": True, "false": False})
_period = _above_zero(parse_duration_ms)
_size = _above_zero(parse_size)

# State

STATE_BACKEND: Option[str] = Option(
    "state.backend",
    _choice(
        {
            "rocksdb": "rocksdb",
            "filesystem": "filesystem",
            "memory": "memory",
            "jobmanager": "memory",
            "hashmap": "hashmap",
        }
    ),
    "rocksdb",
    ("state.backend.type",),
)
CHECKPOINTS_DIR: Option[str | None] = Option(
    "state.checkpoints.dir",
    str,
    None,
    ("execution.checkpointing.dir", "state.backend.fs.checkpointdir"),
)
SAVEPOINTS_DIR: Option[str | None] = Option(
    "state.savepoints.dir", str, None, ("execution.checkpointing.savepoint-dir",)
)
INCREMENTAL: Option[bool] = Option(
    "state.backend.incremental", _boolean, True, ("execution.checkpointing.incremental",)
)
NUM_RETAINED: Option[int] = Option(
    "state.checkpoints.num-retained", _whole(1), 2, ("execution.checkpointing.num-retained",)
)
MEMORY_MAX_SIZE: Option[int] = Option("state.backend.memory.max-size", _size, 100 * 2**20)
ROCKSDB_MANAGED: Option[bool] = Option("state.backend.rocksdb.memory.managed", _boolean, True)
ROCKSDB_FIXED_PER_SLOT: Option[int | None] = Option(
    "state.backend.rocksdb.memory.fixed-per-slot", _size, None
)
ROCKSDB_LOCAL_DIR: Option[str | None] = Option(
    "state.backend.rocksdb.localdir", _first_folder, None
)
ROCKSDB_BLOCK_CACHE_SIZE: Option[int] = Option(
    "state.backend.rocksdb.block.cache-size", _size, 8 * 2**20
)
ROCKSDB_THREADS: Option[int] = Option("state.backend.rocksdb.thread.num", _whole(1, 1024), 2)
MANAGED_MEMORY_SIZE: Option[int | None] = Option("taskmanager.memory.managed.size", _size, None)

# Checkpoints

CHECKPOINT_INTERVAL: Option[int] = Option("execution.checkpointing.interval", _period, 10_000)
CHECKPOINT_TIMEOUT: Option[int] = Option("execution.checkpointing.timeout", _period, 600_000)
CHECKPOINT_MIN_PAUSE: Option[int] = Option(
    "execution.checkpointing.min-pause", parse_duration_ms, 0
)
TOLERABLE_FAILED_CHECKPOINTS: Option[int | None] = Option(
    "execution.checkpointing.tolerable-failed-checkpoints", _whole(0), None
)
RETAIN_ON_CANCEL: Option[bool] = Option(
    "execution.checkpointing.externalized-checkpoint-retention",
    _choice(
        {
            "RETAIN_ON_CANCELLATION": True,
            "DELETE_ON_CANCELLATION": False,
            "NO_EXTERNALIZED_CHECKPOINTS": False,
        }
    ),
    True,
    default_name="RETAIN_ON_CANCELLATION",
)

# Restarts

RESTART_STRATEGY: Option[str | None] = Option(
    "restart-strategy",
    _choice(
        {
            "none": "none",
            "off": "none",
            "disable": "none",
            "fixed-delay": "fixed-delay",
            "fixeddelay": "fixed-delay",
            "failure-rate": "failure-rate",
            "failurerate": "failure-rate",
            "exponential-delay": "exponential-delay",
            "exponentialdelay": "exponential-delay",
        }
    ),
    None,
    ("restart-strategy.type",),
)
RESTART_FIXED_ATTEMPTS: Option[int] = Option("restart-strategy.fixed-delay.attempts", _whole(0), 1)
RESTART_FIXED_DELAY: Option[int] = Option(
    "restart-strategy.fixed-delay.delay", parse_duration_ms, 1000
)
RESTART_RATE_MAX_FAILURES: Option[int] = Option(
    "restart-strategy.failure-rate.max-failures-per-interval", _whole(1), 1
)
RESTART_RATE_INTERVAL: Option[int] = Option(
    "restart-strategy.failure-rate.failure-rate-interval", _period, 60_000
)
RESTART_RATE_DELAY: Option[int] = Option(
    "restart-strategy.failure-rate.delay", parse_duration_ms, 1000
)
RESTART_INITIAL_BACKOFF: Option[int] = Option(
    "restart-strategy.exponential-delay.initial-backoff", _period, 1000
)
RESTART_MAX_BACKOFF: Option[int] = Option(
    "restart-strategy.exponential-delay.max-backoff", _period, 60_000
)
RESTART_BACKOFF_MULTIPLIER: Option[float] = Option(
    "restart-strategy.exponential-delay.backoff-multiplier", _real(1, 1000), 1.5
)
RESTART_RESET_THRESHOLD: Option[int] = Option(
    "restart-strategy.exponential-delay.reset-backoff-threshold", _period, 3_600_000
)
RESTART_JITTER: Option[float] = Option(
    "restart-strategy.exponential-delay.jitter-factor", _real(0, 1), 0.1
)
RESTART_ATTEMPTS_BEFORE_RESET: Option[int | None] = Option(
    "restart-strategy.exponential-delay.attempts-before-reset-backoff", _whole(1), None
)

# Parallelism

PARALLELISM: Option[int] = Option("parallelism.default", _whole(1, 32768), 1)
MAX_PARALLELISM: Option[int] = Option("pipeline.max-parallelism", _whole(1, 32768), 128)
TASK_SLOTS: Option[int] = Option("taskmanager.numberOfTaskSlots", _whole(1, 32768), 1)

# The cluster

HEARTBEAT_INTERVAL: Option[int] = Option("heartbeat.interval", _period, 1000)
HEARTBEAT_TIMEOUT: Option[int] = Option("heartbeat.timeout", _period, 10_000)
JOBMANAGER_ADDRESS: Option[str] = Option("jobmanager.rpc.address", str, "127.0.0.1")
JOBMANAGER_PORT: Option[int] = Option("jobmanager.rpc.port", _whole(0, 65535), 6123)
JOBMANAGER_BIND_HOST: Option[str] = Option("jobmanager.bind-host", str, "127.0.0.1")
JOBMANAGER_DIR: Option[str | None] = Option("jobmanager.dir", str, None)
TASKMANAGER_HOST: Option[str] = Option("taskmanager.host", str, "127.0.0.1")
TASKMANAGER_BIND_HOST: Option[str] = Option("taskmanager.bind-host", str, "127.0.0.1")
TMP_DIR: Option[str | None] = Option("io.tmp.dirs", _first_folder, None, ("taskmanager.tmp.dirs",))

MAX_REQUEST_SIZE: Option[int] = Option("jobmanager.rpc.max-request-size", _size, 2**30)
DRAIN_TIMEOUT: Option[int] = Option("taskmanager.drain-timeout", parse_duration_ms, 25_000)
READY_FILE: Option[str | None] = Option("taskmanager.ready-file", str, None)
SLOTS_MEMORY_LIMIT: Option[int | None] = Option("taskmanager.memory.slots.max-size", _size, None)
CLIENT_TIMEOUT: Option[int] = Option("client.timeout", parse_duration_ms, 60_000)

# The web UI, the REST API and logs

REST_PORT: Option[int] = Option("rest.port", _whole(0, 65535), 8081)
REST_BIND_ADDRESS: Option[str | None] = Option("rest.bind-address", str, None, ("rest.bind-host",))
REST_ADDRESS: Option[str | None] = Option("rest.address", str, None)
LOG_FORMAT: Option[str] = Option(
    "logging.format", _choice({"text": "text", "json": "json"}), "text"
)
LOG_LEVEL: Option[str] = Option(
    "logging.level",
    _choice({level: level for level in ("DEBUG", "INFO", "WARNING", "ERROR")}),
    "INFO",
)

# High availability

HIGH_AVAILABILITY: Option[str] = Option(
    "high-availability",
    _choice(
        {
            "none": "none",
            "zookeeper": "zookeeper",
            "kubernetes": "kubernetes",
            "org.apache.flink.kubernetes.highavailability.KubernetesHaServicesFactory": (
                "kubernetes"
            ),
        }
    ),
    "none",
    ("high-availability.type",),
)
HA_STORAGE_DIR: Option[str | None] = Option("high-availability.storageDir", str, None)
CLUSTER_ID: Option[str] = Option(
    "high-availability.cluster-id", _cluster_id, "default", ("kubernetes.cluster-id",)
)
ZOOKEEPER_QUORUM: Option[str | None] = Option("high-availability.zookeeper.quorum", str, None)
ZOOKEEPER_ROOT: Option[str] = Option("high-availability.zookeeper.path.root", str, "/tailrace")
ZOOKEEPER_SESSION_TIMEOUT: Option[int] = Option(
    "high-availability.zookeeper.client.session-timeout", _period, 15_000
)
KUBERNETES_LEASE: Option[int] = Option(
    "high-availability.kubernetes.leader-election.lease-duration", _period, 15_000
)
KUBERNETES_NAMESPACE: Option[str | None] = Option("kubernetes.namespace", str, None)
KUBERNETES_CONFIG_FILE: Option[str | None] = Option("kubernetes.config.file", str, None)

# TLS

TLS_ENABLED: Option[bool] = Option(
    "security.ssl.enabled", _boolean, False, ("security.ssl.internal.enabled",)
)
TLS_REST_ENABLED: Option[bool] = Option("security.ssl.rest.enabled", _boolean, False)
TLS_MUTUAL: Option[bool] = Option(
    "security.ssl.mutual", _boolean, False, ("security.ssl.rest.authentication-enabled",)
)
TLS_CERTIFICATE: Option[str | None] = Option("security.ssl.certificate", str, None)
TLS_KEY: Option[str | None] = Option("security.ssl.key", str, None)
TLS_CA: Option[str | None] = Option("security.ssl.ca", str, None)
TLS_SERVER_NAME: Option[str | None] = Option("security.ssl.server-name", str, None)

# Storage

S3_ENDPOINT: Option[str | None] = Option("s3.endpoint", str, None, ("fs.s3a.endpoint",))
S3_REGION: Option[str | None] = Option(
    "s3.region", str, None, ("s3.endpoint.region", "fs.s3a.endpoint.region")
)
S3_ACCESS_KEY: Option[str | None] = Option(
    "s3.access-key", str, None, ("s3.access.key", "fs.s3a.access.key"), secret=True
)
S3_SECRET_KEY: Option[str | None] = Option(
    "s3.secret-key", str, None, ("s3.secret.key", "fs.s3a.secret.key"), secret=True
)
S3_PATH_STYLE: Option[bool] = Option(
    "s3.path.style.access", _boolean, False, ("s3.path-style-access", "fs.s3a.path.style.access")
)
OSS_ENDPOINT: Option[str | None] = Option("fs.oss.endpoint", str, None)
OSS_ACCESS_KEY: Option[str | None] = Option("fs.oss.accessKeyId", str, None, secret=True)
OSS_SECRET_KEY: Option[str | None] = Option("fs.oss.accessKeySecret", str, None, secret=True)

ALL: tuple[Option[object], ...] = tuple(
    value for value in list(globals().values()) if isinstance(value, Option)
)
