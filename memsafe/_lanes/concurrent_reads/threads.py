"""Start threads that inherit their parent's settings for torch and NumPy, so that they compute the same bits."""

import contextlib
import contextvars
import threading
from collections.abc import Callable

import numpy as np
import torch

_STACK_BYTES = 2 << 20  # A quarter of Linux's default, which counts against a limit on address space.


def start_thread(target: Callable[[], None], name: str) -> threading.Thread | None:
    """Start a daemon thread, or return None if the system refuses to make one."""
    threads, grad, inference = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    device, numpy_errors = torch.get_default_device(), np.geterr()

    def run() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with (
            torch.inference_mode() if inference else contextlib.nullcontext(),
            torch.set_grad_enabled(grad),
            torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext(),
            device if device.type != "cpu" else contextlib.nullcontext(),
            np.errstate(**numpy_errors),
        ):
            target()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name=name, daemon=True)
    previous_bytes = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except (RuntimeError, MemoryError):
        return None
    finally:
        threading.stack_size(previous_bytes)
    return thread
