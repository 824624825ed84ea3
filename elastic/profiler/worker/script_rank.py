"""Running a script in this rank until it has been timed, and telling the parent what came of it.

The script is also stopped before it saves where no sandbox reaches, or starts workers of its own.
"""

import io
import os
import re
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial, reduce, wraps
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elastic.common.sandbox.programs import Stop
from elastic.common.sandbox.protection import Protection
from elastic.profiler.launch.failures import Failed, failure_of, tail, user_frames, user_traceback
from elastic.profiler.launch.messages import Done, Heartbeat, ScriptLaunch
from elastic.profiler.machine import RankDevice
from elastic.profiler.worker.script_timer import ScriptError, ScriptTimer
from elastic.profiler.worker.store_group import StoreGroup

_TIMEOUT_SHARE = 0.9  # of the parent's, so that this rank's account of a hang comes first
_LAST_LINES = 20
_FIRST_RANK_WAIT_S = 10.0  # for it to come to the same place, and end the run with an answer
_TRAIN_LONGER = "For a surer point, let it train for longer."
_UPLOAD = Stop(
    "began to save, perhaps to remote storage,",
    "Only local files can be protected. Have it save later, or only to a local folder.",
)
_REFUSED_WRITE_ADVICE = (
    "On this machine, the sandbox cannot take that write from another program or from native "
    "code. Do it in Python, or give a folder that holds nothing of value to --allow-writes."
)
_TORCHRUN_VARIABLE = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")
_REFUSALS = re.compile("permission denied|read-?only (file|data)|too large for defined data", re.I)

# A script that has loaded one of these may send its checkpoints to remote storage.
_STORAGE_CLIENTS = (
    *("adlfs", "azure.storage.blob", "boto3", "gcsfs", "google.cloud.storage", "minio"),
    *("paramiko", "s3fs", "s3torchconnector"),
)
# The functions to intercept, by their module.
_SAVERS = {
    "torch": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save"],
    "safetensors.torch": ["serialize_file"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.trainer": ["Trainer._save_checkpoint", "Trainer.save_model"],
    "lightning.pytorch.trainer.trainer": ["Trainer.save_checkpoint"],
    "pytorch_lightning.trainer.trainer": ["Trainer.save_checkpoint"],
}
_UPLOADERS = {
    "huggingface_hub.hf_api": ["HfApi.create_commit"],
    "transformers.trainer": ["Trainer._push_from_checkpoint", "Trainer.push_to_hub"],
}
_SPAWNERS = {"torch.multiprocessing": ["spawn", "start_processes"]}


class ScriptRank:
    """One rank of a script. Once done it waits to be killed, so that no more of the script runs."""

    def __init__(self, launch: ScriptLaunch, rank: int, log: Path, protection: Protection) -> None:
        self._launch, self._rank, self._log, self._protection = launch, rank, log, protection
        self._parent = Connection(os.open(log.with_suffix(".pipe"), os.O_WRONLY))
        self._send_lock = threading.Lock()
        self._group = StoreGroup(rank, launch.layout.real.gpus)
        device = torch.device("cpu")
        if launch.spec.hardware.device == "cuda":
            device = torch.device("cuda", launch.ranks.index(rank))
        RankDevice(device, launch.spec.workload.memory_limit_bytes).limit_memory(len(launch.ranks))
        self._timer = ScriptTimer(launch, self._group, lambda what: self._send(Heartbeat(what)))
        self._is_finished = False
        timeout_s = _TIMEOUT_SHARE * launch.spec.timeout_s
        self._no_step_alarm = threading.Timer(timeout_s, self._on_no_step)
        self._no_step_alarm.daemon = True

    def run(self) -> NoReturn:
        """Run the script, and send the parent either an answer or a failure."""
        register_optimizer_step_post_hook(self._on_step)
        _call_before(_SPAWNERS, self._on_spawn)
        self._protection.programs.on_stop = self._on_program
        self._send(Done(None))
        self._send(Heartbeat("running up to its first step"))
        if self._rank:
            self._group.on_end(lambda: self._send(Done(None)))
        self._no_step_alarm.start()
        try:
            self._run_as_main()
        except SystemExit as leaving:
            if leaving.code and not self._timer.readings.timed:
                self._stop_if_refused_a_write(leaving)
                lines = tail(self._log).splitlines()[-_LAST_LINES:]
                if not isinstance(leaving.code, int):
                    lines.append(str(leaving.code))
                self._refuse(f"exited with an error. {' '.join(lines[-1:])}", "\n".join(lines))
        except ScriptError as error:
            self._refuse(str(error))
        except BaseException as error:
            traceback.print_exc()
            # Later steps skip communication or updates, so they may well fail.
            if not self._timer.readings.timed:
                failure = failure_of(error, in_user_code=True)
                if failure.kind == "crash":
                    self._stop_if_refused_a_write(error)
                self._stop(failure)
        self._finish("ended")

    def _run_as_main(self) -> None:
        script, local_batch = self._launch.script, self._launch.request.local_batch
        if self._launch.hides_torchrun:
            for name in list(filter(_TORCHRUN_VARIABLE.fullmatch, os.environ)):
                del os.environ[name]
        sys.argv = [
            script.target,
            *script.arguments_for(self._launch.layout.with_batch(local_batch)),
        ]
        if script.is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(script.target).resolve().parent))
            runpy.run_path(script.target, run_name="__main__")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_step(self, optimizer: object, *_: Any) -> None:
        if not self._timer.steps:
            self._no_step_alarm.cancel()
            self._protection.plan.first_step_file.touch()
            # Only now, when the script has imported its libraries.
            _call_before(_SAVERS, self._on_save)
            _call_before(_UPLOADERS, self._on_upload)
        if self._guarded(partial(self._timer.on_optimizer_step, optimizer)):
            self._finish("ended")

    def _on_spawn(self, /, *_: Any, **__: Any) -> None:
        self._refuse(
            "starts workers of its own. Give it the arguments with which it runs under torchrun"
        )

    def _on_save(self, /, *args: Any, **kwargs: Any) -> None:
        """Treat a save as an upload if it names a URL, or a client of remote storage is loaded."""
        has_url = any(isinstance(one, str) and "://" in one for one in (*args, *kwargs.values()))
        if has_url or any(client in sys.modules for client in _STORAGE_CLIENTS):
            # A tensor is pickled by saving its storage to memory.
            is_in_memory = len(args) > 1 and isinstance(args[1], io.BytesIO)
            if not is_in_memory or isinstance(args[0], Mapping | torch.nn.Module):
                self._on_upload()

    def _on_upload(self, /, *_: Any, **__: Any) -> None:
        # A dataset may save what it has prepared, in this process or in a loader's.
        loaders = self._timer.loaders
        if not self._is_finished and loaders.is_on_own_thread() and not loaders.is_loading:
            self._cut_short(_UPLOAD)

    def _on_program(self, stop: Stop) -> None:
        if self._timer.loaders.is_on_own_thread():
            self._cut_short(stop)

    def _on_no_step(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = user_frames(traceback.extract_stack(frame)).format()
        self._refuse(
            f"took no step of a torch.optim optimizer in {self._no_step_alarm.interval:.0f} s. "
            "If it takes that long to start, raise --timeout",
            "".join(["It was here:\n", *where]),
        )

    def _stop_if_refused_a_write(self, error: BaseException) -> None:
        """The kernel's refusal may be in the error, or in what another program has just printed."""
        printed = tail(self._log).removesuffix(traceback.format_exc()).splitlines()
        lines = [*printed[-_LAST_LINES:], str(getattr(error, "stderr", "")), str(error)]
        if refusals := [line for line in lines if _REFUSALS.search(line)]:
            event = f"was refused a write ({refusals[-1].strip()[:300]})"
            self._cut_short(Stop(event, _REFUSED_WRITE_ADVICE), user_traceback(error))

    def _cut_short(self, stop: Stop, details: str = "") -> NoReturn:
        """End the script here, with a point from its steps so far if there are enough."""
        if self._rank:
            time.sleep(_FIRST_RANK_WAIT_S)
        elif self._timer.has_enough_steps:
            self._finish(*stop)
        self._refuse(f"{stop.event.removesuffix(',')}. {stop.advice.removesuffix('.')}", details)

    def _finish(self, ending: str, advice: str = _TRAIN_LONGER) -> NoReturn:
        """End the script here. The first rank sends the answer."""
        self._is_finished = True
        self._no_step_alarm.cancel()
        if self._rank and self._timer.steps:
            self._stop()
        result = self._guarded(partial(self._timer.result, ending, advice))
        self._group.announce_end()
        self._stop(Done(result))

    def _guarded(self, function: Callable[[], Any]) -> Any:
        """Call it so that no error of ours passes through the script, which could catch it."""
        try:
            return function()
        except ScriptError as error:
            self._refuse(str(error))
        except Exception as error:
            traceback.print_exc()
            self._stop(failure_of(error, in_user_code=False))

    def _refuse(self, what: str, details: str = "") -> NoReturn:
        """End the whole profiling run, because of `what` the script does."""
        self._stop(Failed("crash", f"it {what}", traceback=details))

    def _stop(self, last_message: Done | Failed | None = None) -> NoReturn:
        if last_message:
            self._send(last_message)
        while True:
            threading.Event().wait()

    def _send(self, message: Heartbeat | Done | Failed) -> None:
        with self._send_lock:
            self._parent.send(message)


def _call_before(functions: Mapping[str, list[str]], hook: Callable[..., None]) -> None:
    """Have `hook` get the arguments of each call of these functions, in the imported modules."""

    def hooked(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def function(*args: Any, **kwargs: Any) -> Any:
            hook(*args, **kwargs)
            return real(*args, **kwargs)

        return function

    for module, paths in functions.items():
        for *parents, name in (path.split(".") for path in paths if module in sys.modules):
            owner = reduce(getattr, parents, sys.modules[module])
            if hasattr(owner, name):
                setattr(owner, name, hooked(getattr(owner, name)))
