"""Apache Hadoop's NameNode and one DataNode, serving HDFS and WebHDFS."""

import json
import subprocess

from tests.support.servers.install import from_maven
from tests.support.servers.ports import free_port
from tests.support.servers.server import Server, http

_NAMENODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
_DATANODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
_LOGGING = """\
log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


class Hdfs(Server):
    name = "hdfs"
    packages = tuple(
        f"org.apache.hadoop:hadoop-{part}:3.5.0" for part in ("common", "hdfs", "hdfs-client")
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.port, self.http_port = free_port(), free_port()
        self.url = f"hdfs://127.0.0.1:{self.port}"
        self.web_url = f"webhdfs://127.0.0.1:{self.http_port}"
        self._configure()
        with self.log.open("ab") as log:
            format_command = self._java(_NAMENODE, "-format", "-force")
            subprocess.run(format_command, cwd=folder, stdout=log, stderr=log, check=True)

    @classmethod
    def install(cls):
        from_maven(cls.home(), cls.packages)

    def launch(self):
        self.spawn(*self._java(_NAMENODE))
        self.spawn(*self._java(_DATANODE))

    def is_ready(self):
        reply = http(self.http_port, "/jmx?qry=Hadoop:service=NameNode,name=FSNamesystemState")
        return any(
            bean["NumLiveDataNodes"] and bean["CapacityTotal"] and bean["FSState"] == "Operational"
            for bean in json.loads(reply)["beans"]
        )

    def _configure(self):
        settings = {
            "fs.defaultFS": self.url,
            "hadoop.tmp.dir": self.folder / "data",
            "dfs.replication": 1,
            "dfs.namenode.safemode.extension": 0,
            "dfs.namenode.http-address": f"127.0.0.1:{self.http_port}",
            "dfs.datanode.hostname": "127.0.0.1",
            "dfs.datanode.address": f"127.0.0.1:{free_port()}",
            "dfs.datanode.ipc.address": f"127.0.0.1:{free_port()}",
            "dfs.datanode.http.address": f"127.0.0.1:{free_port()}",
            # Otherwise WebHDFS often waits 400 ms to close a file.
            "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": 10,
            "dfs.client.block.write.locateFollowingBlock.retries": 12,
            "dfs.heartbeat.interval": "1s",
            "ipc.client.connect.retry.interval": 100,
        }
        properties = "".join(
            f"<property><name>{name}</name><value>{value}</value></property>"
            for name, value in settings.items()
        )
        for name in ("core-site.xml", "hdfs-site.xml"):
            (self.folder / name).write_text(f"<configuration>{properties}</configuration>")
        (self.folder / "log4j.properties").write_text(_LOGGING)
        # Neither daemon starts without its web pages' folders, which may be empty.
        for name in ("hdfs", "datanode", "static"):
            (self.folder / "webapps" / name).mkdir(parents=True)

    def _java(self, *main):
        return [
            *("java", "-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
            "--add-opens=java.base/java.lang=ALL-UNNAMED",
            *("-XX:-UsePerfData", f"-Djava.io.tmpdir={self.folder}"),
            *("-cp", f"{self.folder}:{self.home()}/jars/*", *main),
        ]
