"""Tells a lack of memory from other failures, as it happens. `explain` has the longer table, for logs."""

import errno

_WINDOWS_CODES = (8, 14, 1450, 1455)
_HOST_PHRASES = ("DefaultCPUAllocator", "std::bad_alloc", "bad allocation", "Cannot allocate memory")
_OTHER_PHRASES = (
    "out of memory",
    "memoryerror",
    "paging file",
    # What cuBLAS, cuDNN, oneDNN and the thread pools say when the allocation that failed was their own.
    "_STATUS_ALLOC_FAILED",
    "could not create a primitive",
    "could not execute a primitive",
    "start new thread",
)
_UNSUPPORTED_OPERATOR = "primitive descriptor"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host surely refused an allocation."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_CODES
    if isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _HOST_PHRASES):
        return True
    return isinstance(error, MemoryError)


def suggests_out_of_memory(text: str) -> bool:
    """Whether an error's text or a dead process's output points to a lack of memory, on the host or on a device."""
    text = text.lower()
    phrases = (*_HOST_PHRASES, *_OTHER_PHRASES)
    return any(phrase.lower() in text for phrase in phrases) and _UNSUPPORTED_OPERATOR not in text
