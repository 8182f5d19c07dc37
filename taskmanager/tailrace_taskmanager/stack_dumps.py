"""Let a slot's supervisor see where the slot is, however it hangs or crashes.

Invariant: asking disturbs nothing. The signals land on a thread of their own, since on any other
they would cut short a system call of the user's native code.
"""

import faulthandler
import os
import signal
import threading
from pathlib import Path

from tailrace_taskmanager.slot_settings import CRASH_FILE, STACK_FILE

DUMP_WITH_GIL = signal.SIGUSR2
"""Tried first: frames that are read while Python runs on can vanish under the reader."""
DUMP_WITHOUT_GIL = signal.SIGUSR1
"""For when native code keeps the GIL, which also keeps every frame still."""


def enable(scratch_dir: Path) -> None:
    """Call in a new slot."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    # Only Python's frames are shown, and walking the C stack can be slow or hang in a crash.
    faulthandler.enable(os.open(scratch_dir / CRASH_FILE, flags, 0o600), c_stack=False)
    stack_file = os.open(scratch_dir / STACK_FILE, flags, 0o600)
    faulthandler.register(DUMP_WITHOUT_GIL, stack_file)
    threading.Thread(target=_answer, args=[stack_file], name="stacks", daemon=True).start()


def hold_requests() -> None:
    """Call in the template: each slot, and each thread of a slot, inherits the mask."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_WITH_GIL, DUMP_WITHOUT_GIL])


def _answer(stack_file: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_WITHOUT_GIL])
    while True:
        signal.sigwait([DUMP_WITH_GIL])
        faulthandler.dump_traceback(stack_file)
