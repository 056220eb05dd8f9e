"""The native libraries' standard error is shown when a process fails."""

import os
import subprocess
import sys


def test_command_shows_native_log_only_on_failure():
    script = """
import os, sys
from pneumo_keras import cli
def run_command(arguments):
    "a command"
    os.write(2, b"cuDNN " + b"failed")
    return 1 // int(os.environ["DIVISOR"]) - 1
cli._manage_cache = run_command
sys.exit(cli.main())"""
    for divisor, is_shown in (("1", False), ("0", True)):
        command = [sys.executable, "-c", script, "cache"]
        process = subprocess.run(command, env=os.environ | {"DIVISOR": divisor}, capture_output=True, check=False)
        assert (b"cuDNN failed" in process.stderr) == is_shown
