"""The template process: load everything once, then fork a slot for each request.

It writes one byte on the control socket when it is warm. A request is one byte with two sockets:
the slot's link, and a status socket on which the template writes two lines, the slot's pid and
its exit code. Closing the status socket kills the slot.

Invariant: the template runs no user code, gRPC or thread pool, so forking it is safe; and
neither it, a slot, nor a slot's children outlive the supervisor.
"""

import contextlib
import fcntl
import gc
import io
import os
import resource
import select
import signal
import socket
import sys
import traceback
import warnings
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from tailrace_taskmanager import stack_dumps
from tailrace_taskmanager.slot_settings import SlotSettings


def _die_with(lifeline: int) -> None:
    """Have the kernel kill this process group once the pipe's other end is closed.

    That needs no thread and no GIL. Other systems rely on the template's own loop.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):
        os._exit(1)  # It was closed before the signal was armed.


def _allow_many_open_files() -> None:
    """RocksDB keeps every file open, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # Some systems refuse an unlimited hard limit's value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _become_slot(link_fd: int, lifeline: int) -> NoReturn:
    from tailrace_taskmanager.slot import run_slot

    os.setpgid(0, 0)
    _die_with(lifeline)
    os.set_inheritable(link_fd, False)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Unlike `random`, NumPy would give every forked slot the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # A slot ends by SIGKILL, which would lose what a user's print() had left in the buffer.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    link = Connection(link_fd)
    settings: SlotSettings = link.recv()
    stack_dumps.enable(settings.scratch_dir)
    run_slot(link, settings)


@dataclass
class _Child:
    status: socket.socket
    lifeline: int
    killed: bool = False

    def tell(self, number: int) -> None:
        with contextlib.suppress(ConnectionError):
            self.status.sendall(b"%d\n" % number)

    def close(self) -> None:
        self.status.close()
        os.close(self.lifeline)


class _Forker:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._children: dict[int, _Child] = {}
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        self._control.sendall(b"w")
        while True:
            living = {c.status.fileno(): pid for pid, c in self._children.items() if not c.killed}
            poller = select.poll()
            for fd in [self._control.fileno(), self._woken.fileno(), *living]:
                poller.register(fd, select.POLLIN)
            ready = {fd for fd, _ in poller.poll()}
            for fd in ready & living.keys():
                self._children[living[fd]].killed = True
                _kill_group(living[fd])
            if self._woken.fileno() in ready:
                self._woken.recv(4096)
                self._reap()
            if self._control.fileno() in ready:
                _, fds, _, _ = socket.recv_fds(self._control, 1, 2)
                if not fds:
                    return
                self._fork(*fds)

    def kill_all(self) -> None:
        for pid in self._children:
            _kill_group(pid)

    def _fork(self, link_fd: int, status_fd: int) -> None:
        their_lifeline, lifeline = os.pipe()
        child = _Child(socket.socket(fileno=status_fd), lifeline)
        try:
            # Python counts the idle housekeeping threads that importing Polars starts.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()
        except OSError:
            pid = -1
        if pid == 0:
            try:
                for ours in (self._control, self._woken, self._wake, child):
                    ours.close()
                for sibling in self._children.values():
                    sibling.close()
                _become_slot(link_fd, their_lifeline)
            except EOFError, ConnectionError:
                pass  # The supervisor has given up on this slot.
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(link_fd)
        os.close(their_lifeline)
        if pid < 0:
            child.close()  # The slots that are running need not share this one's fate.
            return
        # Both sides set the group, so that it exists before either relies on it.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpgid(pid, pid)
        self._children[pid] = child
        child.tell(pid)

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill_group(pid)
                child = self._children.pop(pid)
                child.tell(os.waitstatus_to_exitcode(status))
                child.close()


def main(control_fd: int, lifeline: int, modules: list[str]) -> NoReturn:
    _die_with(lifeline)
    os.set_inheritable(lifeline, False)
    stack_dumps.hold_requests()
    _allow_many_open_files()
    # Imports make no garbage worth the search, and frozen objects stay shared after a fork.
    gc.disable()
    from tailrace_taskmanager.slot import preload

    preload()
    for module in modules:
        import_module(module)
    gc.freeze()
    gc.enable()
    forker = _Forker(socket.socket(fileno=control_fd))
    try:
        with contextlib.suppress(ConnectionError):
            forker.serve()
    finally:
        forker.kill_all()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
