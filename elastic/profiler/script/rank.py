"""Running a script in this rank until it has been timed, and telling the parent what came of it."""

import os
import re
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elastic.profiler.launch import worker_logs
from elastic.profiler.launch.messages import Done, Failed, Heartbeat, ScriptOrder
from elastic.profiler.script import guards
from elastic.profiler.script.peers import Peers
from elastic.profiler.script.timing import ScriptError, ScriptTimer
from elastic.profiler.users_code import users_frames, users_traceback
from elastic.profiler.worker.failures import failure_of
from elastic.profiler.workloads.script import Script
from elastic.sandbox.inside import Protection
from elastic.sandbox.programs import Stop

_PATIENCE = 0.9  # of the parent's, so that this rank's account of a hang comes first
_LAST_LINES = 20
_FIRST_RANK_S = 10.0  # for it to come to the same place, and end the run with an answer
_TRAIN_LONGER = "For a surer point, let it train for longer."
_UPLOAD = Stop(
    "began to save, perhaps to remote storage,",
    "Only local files can be protected. Have it save later, or only to a local folder.",
)
_REFUSED_WRITE = Stop(
    "was refused a write",
    "On this machine, the sandbox cannot take that write from another program or from native "
    "code. Do it in Python, or give a folder that holds nothing of value to --allow-writes.",
)
_REFUSALS = re.compile("permission denied|read-?only (file|data)|too large for defined data", re.I)


class ScriptRun:
    """A rank that is done waits to be killed, so that no more of the script runs."""

    def __init__(
        self, order: ScriptOrder, rank: int, pipe: Path, log: Path, protection: Protection
    ) -> None:
        self._protection = protection
        assert order.spec.training
        script = order.spec.training.blueprint
        assert isinstance(script, Script)
        self._order, self._script, self._rank, self._log = order, script, rank, log
        self._parent, self._sending = Connection(os.open(pipe, os.O_WRONLY)), threading.Lock()
        self._peers = Peers(rank, order.layout.gpus)
        self._timer = ScriptTimer(
            order, script, self._peers, lambda what: self._send(Heartbeat(what))
        )
        self._measuring = self._timer.measure()
        self._clock: object = None
        """The first optimizer to step. Its steps are the ones that are timed."""
        self._is_over = False
        self._watchdog = threading.Timer(_PATIENCE * order.spec.timeout_s, self._on_no_step)
        self._watchdog.daemon = True

    def run(self) -> NoReturn:
        register_optimizer_step_post_hook(self._on_step)
        guards.before_spawning(
            partial(
                self._refuse,
                "starts workers of its own. Give it the "
                "arguments with which it runs under torchrun",
            )
        )
        self._protection.programs.on_stop = self._on_program
        self._send(Done(None))
        self._send(Heartbeat("running up to its first step"))
        if self._rank:
            self._peers.when_over(lambda: self._send(Done(None)))
        self._watchdog.start()
        try:
            self._run_as_main()
        except SystemExit as leaving:
            if leaving.code and not self._timer.is_timed:
                self._stop_if_refused_a_write(leaving)
                said = worker_logs.tail(self._log).splitlines()[-_LAST_LINES:]
                said += [str(leaving.code)] * (not isinstance(leaving.code, int))
                self._refuse(f"exited with an error. {' '.join(said[-1:])}", "\n".join(said))
        except ScriptError as error:
            self._refuse(str(error))
        except BaseException as error:
            traceback.print_exc()
            if not self._timer.is_timed:  # after that, its training is not valid
                failure = failure_of(error, self._order.spec.training)
                if failure.kind == "crash":
                    self._stop_if_refused_a_write(error)
                self._stop(failure)
        self._finish("ended")

    def _run_as_main(self) -> None:
        script, order = self._script, self._order
        assert order.spec.training
        if (limit := order.spec.training.workload.memory_limit_bytes) and torch.cuda.is_available():
            index = int(os.environ["LOCAL_RANK"])
            total_bytes = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total_bytes), index)
        sys.argv = [script.target, *script.arguments_for(order.layout, order.request.local_batch)]
        if script.is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(script.target).resolve().parent))
            runpy.run_path(script.target, run_name="__main__")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_step(self, optimizer: object, *_: Any) -> None:
        if self._clock is None:
            self._clock = optimizer
            self._watchdog.cancel()
            self._protection.plan.first_step_file.touch()
            guards.before_uploading(self._on_uploading)
        if optimizer is self._clock:
            self._timer.steps += 1
            if self._guarded(lambda: next(self._measuring, True)):
                self._finish("ended")

    def _on_uploading(self) -> None:
        # A dataset may save what it has prepared, in this process or in a loader's.
        batches = self._timer.batches
        if not self._is_over and batches.is_on_own_thread() and not batches.is_inside:
            self._cut_short(_UPLOAD)

    def _on_program(self, stop: Stop) -> None:
        if self._timer.batches.is_on_own_thread():
            self._cut_short(stop)

    def _stop_if_refused_a_write(self, error: BaseException) -> None:
        """The kernel's refusal may be in the error, or in what another program has just printed."""
        printed = worker_logs.tail(self._log).removesuffix(traceback.format_exc())
        said = [*printed.splitlines()[-_LAST_LINES:], str(getattr(error, "stderr", "")), str(error)]
        if refusals := [line for line in said if _REFUSALS.search(line)]:
            event = f"{_REFUSED_WRITE.event} ({refusals[-1].strip()[:300]})"
            self._cut_short(_REFUSED_WRITE._replace(event=event), users_traceback(error))

    def _cut_short(self, stop: Stop, shown: str = "") -> NoReturn:
        """With a point from the steps so far, if there are enough."""
        if self._rank:
            time.sleep(_FIRST_RANK_S)
        elif self._timer.can_answer:
            self._finish(*stop)
        self._refuse(f"{stop.event.removesuffix(',')}. {stop.advice.removesuffix('.')}", shown)

    def _on_no_step(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = users_frames(traceback.extract_stack(frame)).format()
        self._refuse(
            f"took no step of a torch.optim optimizer in {self._watchdog.interval:.0f} s. If it "
            "takes that long to start, raise --timeout",
            "".join(["It was here:\n", *where]),
        )

    def _finish(self, ending: str, advice: str = _TRAIN_LONGER) -> NoReturn:
        self._is_over = True
        self._watchdog.cancel()
        if self._rank and self._timer.steps:
            self._stop()
        answer = self._guarded(partial(self._timer.answer, ending, advice))
        self._peers.say_over()
        self._stop(Done(answer))

    def _guarded(self, act: Callable[[], Any]) -> Any:
        """No error of ours may pass through the script, which could catch it and go on."""
        try:
            return act()
        except ScriptError as error:
            self._refuse(str(error))
        except Exception as error:
            traceback.print_exc()
            self._stop(failure_of(error, None))

    def _refuse(self, what: str, shown: str = "") -> NoReturn:
        self._stop(Failed("crash", f"it {what}", traceback=shown))

    def _stop(self, last_words: Done | Failed | None = None) -> NoReturn:
        if last_words:
            self._send(last_words)
        while True:
            threading.Event().wait()

    def _send(self, message: Heartbeat | Done | Failed) -> None:
        with self._sending:
            self._parent.send(message)
