"""The `optap` command. Each subcommand has a module, and loads heavy libraries only when it runs."""

import sys


def main() -> None:
    """Run the `optap` command with the arguments in `sys.argv`. Ctrl-C ends it quietly, with status 130."""
    try:
        if sys.argv[1:2] == ["run"]:  # the other commands' imports would delay the program
            from optap.cli.run import run as start_program

            start_program(sys.argv[2:])
        from optap.cli.app import run  # imported here, so that a Ctrl-C during the imports is caught too

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
