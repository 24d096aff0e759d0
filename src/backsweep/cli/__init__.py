"""The `backsweep` command."""

from backsweep.cli._main import main
