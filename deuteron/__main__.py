"""`python -m deuteron` is the `deuteron` command."""

import sys

from deuteron.cli import main

sys.exit(main())
