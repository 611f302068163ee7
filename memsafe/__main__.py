"""`python -m memsafe`, which is the `memsafe` command."""

import sys

from memsafe._cli import main

if __name__ == "__main__":
    sys.exit(main())
