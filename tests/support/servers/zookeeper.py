"""Apache ZooKeeper as one node."""

import socket

from tests.support.servers.install import from_maven
from tests.support.servers.ports import free_port
from tests.support.servers.server import LOOPBACK, Server


class ZooKeeper(Server):
    name = "zookeeper"
    packages = (
        "org.apache.zookeeper:zookeeper:3.10.0",
        "io.dropwizard.metrics:metrics-core:4.1.12.1",
        "org.xerial.snappy:snappy-java:1.1.10.5",
    )

    def __init__(self, folder, host=LOOPBACK):
        super().__init__(folder, host)
        self.port = free_port()
        self.quorum = f"{host}:{self.port}"
        settings = {
            "tickTime": 100,
            "maxSessionTimeout": 60_000,
            "dataDir": folder / "data",
            "clientPort": self.port,
            "clientPortAddress": host,
            "admin.enableServer": "false",
            "preAllocSize": 1024,
        }
        (folder / "zoo.cfg").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    @classmethod
    def install(cls):
        from_maven(cls.home(), cls.packages)

    def launch(self):
        self.spawn(
            *("java", "-Xmx128m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
            *("-XX:-UsePerfData", "-cp", f"{self.home()}/jars/*"),
            *("org.apache.zookeeper.server.ZooKeeperServerMain", "zoo.cfg"),
        )

    def is_ready(self):
        with socket.create_connection((self.host, self.port), timeout=2) as connection:
            connection.sendall(b"srvr")
            return connection.recv(4096).startswith(b"Zookeeper version")

    def ha_config(self, cluster_id, lease_s):
        return {
            "high-availability": "zookeeper",
            "high-availability.cluster-id": cluster_id,
            "high-availability.zookeeper.quorum": self.quorum,
            "high-availability.zookeeper.client.session-timeout": f"{lease_s}s",
        }
