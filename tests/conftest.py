import json
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from elastic.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ELASTIC_LOCK_DIR", f"{tmp_path}-devices")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        """Bad input: exit 2, nothing on standard output, and one message with these phrases."""
        assert (self.status, self.out) == (2, ""), self.err
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        for phrase in phrases:
            assert phrase in message
        return True


@pytest.fixture
def elastic(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def write():
    def write_file(name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write_file


@pytest.fixture(scope="session")
def toy_profiles(tmp_path_factory):
    """Profiles whose measured rows make replays easy to work by hand. A node has 4 GPUs."""
    from toys import save_toy_profiles

    folder = tmp_path_factory.mktemp("profiles")
    save_toy_profiles(folder)
    return folder
