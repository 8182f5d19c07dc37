"""A cluster whose HTTP side can be called, and the jobs that the tests watch on it."""

import json
import shutil

import pytest
import requests

from tests.support.cluster import Cluster, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
NAME = f'{MARKUP} "a\\b"'
SECRET = "hunter2-secret"

# Raises once for each file `fail` that appears.
JOB = f"""
    import logging, os, sys, time
    import polars as pl
    import tailrace as tr

    began, cwd = int(time.time() * 1000), os.getcwd()

    def events(start, stop):
        return pl.DataFrame({{"k": [f"{MARKUP}{{n % 7}}" for n in range(start, stop)],
                             "ts": [began + 10 * n for n in range(start, stop)]}})

    def check(frame, greeted=[]):
        if not greeted:
            greeted.append(print("printed {MARKUP}"))
            logging.getLogger("mine").warning("logged %s", "{SECRET}")
        tr.counter("checked").inc(frame.height)
        tr.gauge("level").set(2.5)
        if os.path.exists(f"{{cwd}}/fail"):
            os.remove(f"{{cwd}}/fail")
            raise ValueError("bad {MARKUP}")
        return frame

    config = {{"s3.secret-key": "{SECRET}", "execution.checkpointing.timeout": "600250 ms"}}
    env = tr.StreamExecutionEnvironment(config=config)
    env.enable_checkpointing("500ms")
    rows = env.from_source(tr.GeneratorSource(events, rate=100), event_time="ts", max_delay="0s")
    checked = rows.map_batches(check, schema=rows.schema).name("{MARKUP}")
    counts = checked.key_by("k").window(tr.Tumbling("1s")).agg(n=tr.count())
    counts.sink_to(tr.FileSink(f"out-{{began}}", format="csv"))
    env.execute(sys.argv[1])
"""


def http_session(token=None):
    session = requests.Session()
    session.trust_env = False
    if token:
        session.headers["Authorization"] = f"Bearer {token}"
    return session


class WatchedCluster(Cluster):
    def __init__(self, folder):
        super().__init__(folder, taskmanagers=1, slots=8)
        self.url = self.jobmanager.wait_for_output(r"web UI is at (\S+)")[1]
        self.http = http_session(self.token)
        self.write("job.py", JOB)

    def call(self, method, path, status=200, **how):
        response = self.http.request(method, self.url + path, timeout=60, **how)
        assert response.status_code == status, response.text
        return response.json()

    def get(self, path):
        return self.call("GET", path)

    def running(self, name):
        job = self.submit("--fresh", "job.py", name)
        self.wait_for_checkpoints(job)
        return job

    def fail_once(self, job):
        self.write("fail", "")
        self.wait_for(job, lambda status: status["restarts"] and status["state"] == "RUNNING")
        self.wait_for_checkpoints(job)

    def outcome(self, path, trigger):
        path = f"{path}/{trigger['request-id']}"
        wait_until(lambda: self.get(path)["status"] == {"id": "COMPLETED"}, path)
        return self.get(path)["operation"]

    def cancel_all(self):
        for job in self.get("/jobs/overview")["jobs"]:
            if job["end-time"] < 0:
                self.call("PATCH", f"/jobs/{job['jid']}", 202)
        wait_until(lambda: not self.get("/overview")["jobs-running"], "the end of all jobs")

    def log(self, job, *flags):
        return [
            json.loads(line) for line in self.run("logs", "--json", *flags, job).stdout.splitlines()
        ]


def launch_chromium(playwright):
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH.")
    flags = ["gpu", "quic", "background-networking", "component-update", "sync"]
    arguments = ["--no-first-run", "--no-proxy-server", *(f"--disable-{flag}" for flag in flags)]
    return playwright.chromium.launch(executable_path=program, args=arguments)
