import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomli_w

from elastic.common.errors import InputError
from elastic.live import JobQueue
from elastic.live.mailbox import MAILBOX_VARIABLE
from elastic.live.store import StateStore


class Site:
    """A jobs file in the current folder, and real controllers for it."""

    def __init__(self):
        self.controllers, self.env = [], dict(os.environ)
        self.options, self.as_user = ["--device", "cpu"], {}
        self.python = sys.executable
        self.queue = JobQueue("jobs.toml")

    def write(self, *jobs, **shared):
        Path("jobs.toml").write_text(tomli_w.dumps(shared | {"jobs": list(jobs)}))

    def start(self, *options):
        command = self.python, "-m", "elastic", "run", "jobs.toml", "--json"
        with Path("out").open("w") as out, Path("err").open("w") as err:
            arguments = [*command, *self.options, *map(str, options)]
            self.controllers.append(
                subprocess.Popen(arguments, stdout=out, stderr=err, env=self.env, **self.as_user)
            )
        return self.controllers[-1]

    def finish(self, status=0):
        assert self.controllers[-1].wait(240) == status, self.said()
        return json.loads(Path("out").read_text() or "null")

    def run(self, *options, status=0):
        self.start(*options)
        return self.finish(status)

    def interrupt(self):
        self.controllers[-1].send_signal(signal.SIGINT)
        self.finish(130)

    def said(self):
        return "".join(
            path.read_text() for path in [Path("err"), *Path().glob("jobs.run/jobs/*/log.txt")]
        )

    def record(self, name):
        with suppress(InputError), StateStore(Path("jobs.run")) as store:
            return next((one for one in store.records() if one.spec.name == name), None)
        return None

    def wait_for(self, is_so, limit_s=120):
        until_s = time.monotonic() + limit_s
        while not is_so():
            assert time.monotonic() < until_s, self.said()
            assert self.controllers[-1].poll() is None or is_so(), self.said()
            time.sleep(0.05)

    def wait_until_started(self, name):
        self.wait_for(
            lambda: (
                (one := self.record(name)) and one.active_attempt and one.active_attempt.started_s
            )
        )

    def wait_until_said(self, phrase):
        self.wait_for(lambda: phrase in self.said())

    def wait_until_training(self, name, gpus):
        def is_training():
            run = (record := self.record(name)) and record.active_attempt
            return run and run.gpus == gpus and run.status

        self.wait_for(is_training)


@pytest.fixture
def site(tmp_path):
    yield (site := Site())
    for controller in site.controllers:
        controller.kill()
        controller.wait()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MAILBOX_VARIABLE, "").startswith(str(tmp_path)):
                process.kill()
