"""The `optap` command. Each subcommand has a module, and loads heavy libraries only when it runs."""


def main() -> None:
    """Run the `optap` command with the arguments in `sys.argv`. Ctrl-C ends it quietly, with status 130."""
    try:
        from optap.cli.app import run  # imported here, so that a Ctrl-C during the imports is caught too

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
