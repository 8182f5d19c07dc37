"""Apache Kafka as one KRaft node, with a plain listener and one that wants SASL over TLS."""

import socket
import subprocess
import uuid

from tests.support.servers.install import from_maven
from tests.support.servers.ports import free_port
from tests.support.servers.server import LOOPBACK, Server

_VERSION = "4.4.0"
_CLUSTER_ID = "dGFpbHJhY2UtdGVzdHMwMA"
_SMALL_JVM = ("-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
_LOGGING = """\
rootLogger.level=WARN
rootLogger.appenderRef.console.ref=console
appender.console.type=Console
appender.console.name=console
"""


class Kafka(Server):
    name = "kafka"
    packages = (
        f"org.apache.kafka:kafka_2.13:{_VERSION}",
        "org.apache.logging.log4j:log4j-slf4j-impl:2.26.1",
    )
    user, password = "tester", "a-test-passw0rd"

    def __init__(self, folder, java_options=_SMALL_JVM, host=LOOPBACK):
        super().__init__(folder, host)
        self.port, self.secure_port = free_port(), free_port()
        self.brokers = f"{host}:{self.port}"
        self.secure_brokers = f"{host}:{self.secure_port}"
        self.certificate = folder / "certificate.pem"
        self._java_options = java_options
        self._make_certificate()
        self._configure()
        format = ("format", "-t", _CLUSTER_ID, "-c", "server.properties")
        self._run(*self._java("kafka.tools.StorageTool", *format))

    @classmethod
    def install(cls):
        from_maven(cls.home(), cls.packages)

    def launch(self):
        self.spawn(*self._java("kafka.Kafka", "server.properties"))

    def is_ready(self):
        from confluent_kafka import KafkaException

        socket.create_connection((self.host, self.port)).close()
        try:
            return bool(self.admin().list_topics(timeout=2).brokers)
        except KafkaException:
            return False

    def admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})

    def new_topic(self, partitions=1, **config):
        from confluent_kafka.admin import NewTopic

        name, admin = f"topic-{uuid.uuid4().hex[:12]}", self.admin()
        config = {key.replace("_", "."): str(value) for key, value in config.items()}
        admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result()
        return name

    def _configure(self):
        controller = f"127.0.0.1:{free_port()}"
        listeners = f"PLAINTEXT://{self.brokers},SASL_SSL://{self.secure_brokers}"
        login = "org.apache.kafka.common.security.plain.PlainLoginModule"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT"
            ),
            "log.dirs": self.folder / "data",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{login} required user_{self.user}="{self.password}";'
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "keystore.pem",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
            "group.initial.rebalance.delay.ms": 0,
            # Tests write rows with old timestamps, which must not be deleted for their age.
            "log.retention.ms": -1,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.index.size.max.bytes": 1 << 20,
            # A node that was killed may join again only once its last session has run out.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 250,
        }
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        (self.folder / "server.properties").write_text(lines)
        (self.folder / "log4j2.properties").write_text(_LOGGING)

    def _make_certificate(self):
        key = self.folder / "key.pem"
        self._run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
            *("-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", key, "-out", self.certificate),
        )
        (self.folder / "keystore.pem").write_text(key.read_text() + self.certificate.read_text())

    def _run(self, *command):
        with self.log.open("ab") as log:
            subprocess.run(command, cwd=self.folder, stdout=log, stderr=log, check=True)

    def _java(self, *main):
        return [
            *("java", *self._java_options, "-XX:-UsePerfData"),
            *("-Dlog4j2.disableJmx=true", f"-Djava.io.tmpdir={self.folder}"),
            *("-cp", f"{self.folder}:{self.home()}/jars/*", *main),
        ]
