"""Interprets Ray's exceptions, and words the errors that come from running on another machine."""

from ray import exceptions

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.events import Exit
from memsafe._transport import protocol
from memsafe._transport.errors import unwrap_error

# Ray has one exception for all deaths of an actor, so only its text tells them apart.
_MEMORY_SIGNS = ("NODE_OUT_OF_MEMORY", "running low on memory")
_NODE_SIGNS = ("node has died", "node was terminated")
_MODULE_FIX = (
    "Install the same packages on every node, or list them in `ray.init(runtime_env={'pip': [...]})`. A module of your "
    "own is sent if the script has imported it before the loop; `runtime_env={'working_dir': '.'}` sends all of them."
)


def cause_of_death(error: BaseException) -> tuple[Exit | None, str]:
    """Return how an actor ended, and a verb phrase for it. None means that Ray only saw its process go."""
    text = str(error)
    if isinstance(error, exceptions.OutOfMemoryError) or any(sign in text for sign in _MEMORY_SIGNS):
        return Exit.OUT_OF_MEMORY, "was stopped by Ray because its node is low on memory"
    if isinstance(error, exceptions.ObjectStoreFullError | exceptions.OutOfDiskError):
        return Exit.OUT_OF_MEMORY, "found no room for its batch in Ray's object store"
    if isinstance(error, exceptions.RayTaskError):
        how = Exit.OUT_OF_MEMORY if is_out_of_memory(error.cause) else Exit.CRASHED
        return how, f"failed with {error.cause!r}"
    is_lost = isinstance(error, exceptions.ObjectLostError | exceptions.NodeDiedError)
    if is_lost or getattr(error, "preempted", False) or any(sign in text for sign in _NODE_SIGNS):
        return Exit.KILLED, "was lost with its node"
    if "ray.kill" in text:
        return Exit.KILLED, "was killed with `ray.kill`"
    return None, "has crashed or been killed"


def setup_error(error: BaseException) -> Exception | None:
    """Return the error to raise if an actor failed to start for a reason that any other would fail for too."""
    is_setup = isinstance(error, exceptions.RayTaskError | exceptions.RuntimeEnvSetupError)
    if not (is_setup or getattr(error, "actor_init_failed", False)):
        return None
    return RuntimeError(
        f"a Ray actor could not start. Every node needs the same memsafe and torch as this one, and the runtime_env "
        f"must install there. Ray says: {error}"
    )


def to_error(host: str, outcome: protocol.Raised | protocol.OutOfMemory | protocol.CannotLoad) -> Exception:
    """Return an actor's exception, with advice if its node may lack something that the loop's node has."""
    error, where = unwrap_error(outcome.error), f"\nThis worker is a Ray actor on {host}."
    if type(outcome) is protocol.OutOfMemory:
        fix = "Lower batch_size, or reserve memory for each actor with ray_actor_options={'memory': BYTES}."
    elif isinstance(error, ImportError):
        fix = _MODULE_FIX
    elif isinstance(error, FileNotFoundError):
        fix = "Every node must have the file at that path. Use an absolute path on shared storage, or object storage."
    else:
        return error
    return unwrap_error(outcome.error, f"{where} {fix}")
