"""The lock around compiling and loading."""

import os
import threading

COMPILE_LOCK = threading.RLock()

# A fork waits for a compile in another thread, or the child would inherit LLVM half way through it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=COMPILE_LOCK.release
    )
