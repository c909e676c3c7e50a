"""Keeps `runtime.cli:main` and `python -m runtime.cli` working. The command itself is `optap.cli`."""

import importlib


def main() -> None:
    """Run the `optap` command with the arguments in `sys.argv`."""
    importlib.import_module("optap.cli").main()  # by name, since `runtime` must not import `optap`


if __name__ == "__main__":
    main()
