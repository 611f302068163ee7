"""Makes the large imports cheaper in each Python that the tests start. It imports none of them.

A third of what importing torch costs is the garbage collector's, which walks the same lasting objects again and again,
and then once more at exit. So whatever outlives a collection during such an import is frozen. At all other times the
collector works as ever.
"""

import atexit
import gc
import sys

LARGE = {"torch", "torch._dynamo", "accelerate", "datasets", "lightning", "ray", "ray.train", "transformers.trainer"}
made_since_freezing = []


def is_being_imported(name):
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return getattr(spec, "_initializing", False)


def freeze_survivors(phase, _):
    if phase != "stop":
        return
    if any(map(is_being_imported, LARGE)):
        gc.freeze()
        made_since_freezing[:] = [[]]
    else:
        gc.callbacks.remove(freeze_survivors)  # A Ctrl-C that came during a callback would be lost.


@atexit.register
def thaw():
    """A frozen cycle is never finalised, and memsafe must meet the usual exit, unless the program itself froze."""
    if "memsafe" in sys.modules and made_since_freezing:
        [marker] = made_since_freezing
        if any(each is marker for each in gc.get_objects()):  # Which lists nothing that is frozen.
            gc.unfreeze()


class NoticesLargeImports:
    def find_spec(self, name, path, target=None):
        """Finds nothing, but is asked for each part of a large import."""
        if freeze_survivors not in gc.callbacks and any(map(is_being_imported, LARGE)):
            gc.callbacks.append(freeze_survivors)


sys.meta_path.insert(0, NoticesLargeImports())
