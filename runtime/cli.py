"""Keeps `runtime.cli:main` and `python -m runtime.cli` working. The command itself is `optap.cli`."""

import runpy


def main() -> None:
    """Run the `optap` command with the arguments in `sys.argv`."""
    runpy.run_module("optap.cli")


if __name__ == "__main__":
    main()
