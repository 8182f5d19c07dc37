"""Prometheus's own checker of metrics. It is installed as a server is, but only run."""

import subprocess

from tests.support.servers.install import Installable, from_debian


class Promtool(Installable):
    name = "promtool"
    packages = ("prometheus",)

    @classmethod
    def install(cls):
        from_debian(cls.home(), cls.packages)

    @classmethod
    def complaints(cls, metrics):
        command = [cls.home() / "root/usr/bin/promtool", "check", "metrics"]
        done = subprocess.run(command, input=metrics, capture_output=True, text=True)
        return (done.stdout + done.stderr) or (
            f"status {done.returncode}" if done.returncode else ""
        )
