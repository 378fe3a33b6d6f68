"""`python -m polytag`."""

import sys

from polytag import main

sys.exit(main())
