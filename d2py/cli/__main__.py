"""`python -m d2py.cli`, for where the `d2py` command is not on the PATH."""

from d2py.cli import main

raise SystemExit(main())
