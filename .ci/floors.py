"""Prints the oldest allowed version of each dependency outside `dev`, as a requirements file."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parent.parent / "pyproject.toml").read_text())["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in ("all", "dev")]
for group in (project["dependencies"], *extras):
    for requirement in group:
        if not re.fullmatch(r"[\w.\[\]-]+>=[\d.]+(; .+)?", requirement):
            sys.exit(f"pyproject.toml: write {requirement!r} as NAME>=VERSION, so that its floor is tested")
        print(requirement.replace(">=", "==", 1))
