"""Launch FlinkJobs.java (every workload but etl) on the jars in the apache-flink wheel."""

import importlib.util
import os
import subprocess
from pathlib import Path

from benchmarks.job import Job, parse_job
from benchmarks.rivals.flink_settings import jvm_flags, settings


def java_command(home: Path, source: Path, job: Job, *jar_folders: str) -> list[str]:
    """What runs `source`, which is compiled first. `home` is the pyflink package."""
    classes = job.state.parent / "classes"
    jars = [f"{folder}/*" for folder in (home / "lib", *jar_folders)]
    compiled, path = classes / f"{source.stem}.class", os.pathsep.join([*jars, str(classes)])
    if not compiled.exists() or compiled.stat().st_mtime < source.stat().st_mtime:
        subprocess.run(["javac", "-proc:none", "-cp", path, "-d", classes, source], check=True)
    command = ["java", *jvm_flags(job), "-cp", path, f"-Dlog.file={job.state}/flink.log"]
    return [*command, f"-Dlog4j.configurationFile={home}/conf/log4j.properties", source.stem]


def launch(
    source: Path, job: Job, arguments: list[str], options: dict[str, str], *jar_folders: str
) -> None:
    """Replace this process with the JVM, on the Flink that this interpreter has."""
    spec = importlib.util.find_spec("pyflink")
    assert spec and spec.origin, "install apache-flink first"
    command = java_command(Path(spec.origin).parent, source, job, *jar_folders)
    os.execvp("java", [*command, *arguments, *(f"{key}={value}" for key, value in options.items())])


def main(job: Job) -> None:
    arguments = [job.workload, str(job.data), str(job.out), str(job.delay_s)]
    launch(Path(__file__).with_name("FlinkJobs.java"), job, arguments, settings(job))


if __name__ == "__main__":
    main(parse_job())
