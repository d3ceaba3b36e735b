"""Ends the processes that a slot left behind. The actor's watchdog runs this once it has gone."""

import sys

from mpconsole.core.devices.processes import end_all

SLOT_MARKER = "MPCONSOLE_SLOT"

if __name__ == "__main__":
    end_all([], SLOT_MARKER, sys.argv[1])
