"""Makes the large imports cheaper in each Python that the tests start. It imports none of them.

A third of what importing torch costs is the garbage collector's, which walks the same lasting objects again and again,
and then once more at exit. So whatever outlives a collection during such an import is frozen. At all other times the
collector works as ever.
"""

import gc
import sys

LARGE = {"torch", "torch._dynamo", "accelerate", "datasets", "lightning", "ray", "ray.train", "transformers.trainer"}


def is_being_imported(name):
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return getattr(spec, "_initializing", False)


def freeze_survivors(phase, _):
    if phase != "stop":
        return
    if any(map(is_being_imported, LARGE)):
        gc.freeze()
    else:
        gc.callbacks.remove(freeze_survivors)  # A Ctrl-C that came during a callback would be lost.


class NoticesLargeImports:
    def find_spec(self, name, path, target=None):
        """Finds nothing, but is asked for each part of a large import."""
        if freeze_survivors not in gc.callbacks and any(map(is_being_imported, LARGE)):
            gc.callbacks.append(freeze_survivors)


sys.meta_path.insert(0, NoticesLargeImports())
