"""Running a script in this rank until it has been timed, and telling the parent what came of it."""

import os
import runpy
import sys
import threading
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
from elastic.profiler.users_code import users_frames
from elastic.profiler.worker.failures import failure_of
from elastic.profiler.workloads.script import Script

_PATIENCE = 0.9  # of the parent's, so that this rank's account of a hang comes first
_LAST_LINES = 20


class ScriptRun:
    """A rank that is done waits to be killed, so that no more of the script runs."""

    def __init__(self, order: ScriptOrder, rank: int, pipe: Path, log: Path) -> None:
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
        self._send(Done(None))
        self._send(Heartbeat("running up to its first step"))
        if self._rank:
            self._peers.when_over(lambda: self._send(Done(None)))
        self._watchdog.start()
        try:
            self._run_as_main()
        except SystemExit as leaving:
            if leaving.code and not self._timer.is_timed:
                said = worker_logs.tail(self._log).splitlines()[-_LAST_LINES:]
                said += [str(leaving.code)] * (not isinstance(leaving.code, int))
                self._refuse(f"exited with an error. {' '.join(said[-1:])}", "\n".join(said))
        except ScriptError as error:
            self._refuse(str(error))
        except BaseException as error:
            traceback.print_exc()
            if not self._timer.is_timed:  # after that, its training is not valid
                self._stop(failure_of(error, self._order.spec.training))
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
            guards.before_saving(self._on_saving)
        if optimizer is self._clock:
            self._timer.steps += 1
            if self._guarded(lambda: next(self._measuring, True)):
                self._finish("ended")

    def _on_saving(self) -> None:
        # A dataset may save what it has prepared, in this process or in a loader's.
        batches = self._timer.batches
        if not self._is_over and batches.is_on_own_thread() and not batches.is_inside:
            self._finish("began to save")

    def _on_no_step(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = users_frames(traceback.extract_stack(frame)).format()
        self._refuse(
            f"took no step of a torch.optim optimizer in {self._watchdog.interval:.0f} s. If it "
            "takes that long to start, raise --timeout",
            "".join(["It was here:\n", *where]),
        )

    def _finish(self, ending: str) -> NoReturn:
        self._is_over = True
        self._watchdog.cancel()
        if self._rank and self._timer.steps:
            self._stop()
        answer = self._guarded(partial(self._timer.answer, ending))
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
