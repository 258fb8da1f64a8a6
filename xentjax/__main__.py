"""`python -m xentjax` is the `xentjax` command."""

import sys

from xentjax._cli import main

if __name__ == "__main__":
    sys.exit(main())
