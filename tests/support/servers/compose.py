"""Docker Compose. It is only installed: reading a compose file needs no engine."""

from tests.support.servers.install import Installable, from_conda_forge


class Compose(Installable):
    name = "compose"
    packages = ("docker-compose",)

    @classmethod
    def install(cls):
        from_conda_forge(cls.home(), cls.packages)
