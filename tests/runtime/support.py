import json
import subprocess
import sys
import textwrap

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc and tools")


def in_new_process(program, *arguments):
    """What the program prints, as JSON. One that hangs fails the test."""
    command = [sys.executable, "-c", textwrap.dedent(program), *arguments]
    return json.loads(subprocess.check_output(command, timeout=200))
