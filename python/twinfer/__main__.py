"""`python -m twinfer` is the `twinfer` command."""

import sys

from twinfer._command import main

sys.exit(main())
