"""Keeps out of a page, which is made to be sent on, what tells of people and machines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from os.path import abspath
from pathlib import PureWindowsPath

from sinks.analysis.facts import TRACE
from sinks.analysis.identity import settings_of
from sinks.analysis.scan import Log
from sinks.analysis.selection import Selection, conditions_of
from sinks.arrow.catalog import Row

_ROOT = r"(?<![\w./\\~-])(?:[A-Za-z]:|~)?[/\\]"
_PATH_IN_SETTING = re.compile(_ROOT + r"""[^\s,;'"()\[\]{}]+""")
_SOURCE_FOLDER = re.compile(_ROOT + r"""(?:[^\s,;:'"()/\\]+[/\\])*(?=[^\s/\\]+\.(?:py|ipynb)\b)""")
_USER = re.compile(r"[/\\](?:home|Users)[/\\]([^/\\]+)")


class Privacy:
    """Decides what a page may say of hosts, attributes, traces, users and folders.

    What the selection names was asked for, and so is all of it with `show_private`.
    """

    def __init__(self, logs: Sequence[Log], select: Selection, *, show_private: bool) -> None:
        self.is_open = show_private
        self._asked = set(conditions_of(select))
        self._asked_host = select.host
        hosts = sorted({row["host"] for log in logs for row in log.catalog.tables["sources"].values()})
        self._hosts = {host: f"host {number}" for number, host in enumerate(hosts, 1) if hosts[1:]}
        self._file_names: dict[str, str] = {}
        self._users: dict[str, str] = {}
        self.hide_paths(abspath(path) for log in logs for path in log.paths)  # noqa: PTH100, for URIs too
        for model in (row for log in logs for row in log.catalog.tables["models"].values()):
            settings = settings_of(model["properties"])
            self.hide_paths([model["name"], settings.pop("path", None)])
            self.hide_paths(_PATH_IN_SETTING.findall(" ".join(map(str, settings.values()))))

    def hide_paths(self, paths: Iterable[str | None]) -> None:
        """Have `text` cut these paths, if they are absolute, to their last parts.

        It cannot cut all that looks like a path, since routes and ONNX's operators have such names too.
        """
        for path in filter(None, paths):
            parsed = PureWindowsPath(path)  # this kind of path knows both separators
            if parsed.root and parsed.parent.name:
                self._file_names[path] = parsed.name
            for user in _USER.findall(path):
                self._users.setdefault(user, f"user-{len(self._users) + 1}")
        self._file_names = dict(sorted(self._file_names.items(), key=lambda pair: -len(pair[0])))

    def text(self, text: str) -> str:
        """Return any text of the page without the folders of files, and with users numbered."""
        if self.is_open or not ("/" in text or "\\" in text):
            return text
        for path, name in self._file_names.items():
            text = text.replace(path, name)
        text = _SOURCE_FOLDER.sub("", text)
        # Models or logs of one name are told apart by their folders, which may be their users' homes.
        for user, alias in self._users.items():
            text = re.sub(rf"(?<![\w.-]){re.escape(user)}(?=[/\\])", alias, text)
        return text

    def origin(self, row: Row, facts: Mapping[str, object]) -> list[str]:
        """Describe the process of a request's `row`, and the attributes and the trace among its `facts`."""
        host = row["host"] if self.is_open or self._asked_host else self._hosts.get(row["host"])
        parts = [f"process {row['pid']}" + f" on {host}" * bool(host)] if row["pid"] else []
        attributes = facts.get("attributes")
        for name, value in attributes.items() if isinstance(attributes, dict) else ():
            if self.is_open or name in self._asked:
                parts.append(f"{name}={value}")
        if facts.get(TRACE) and (self.is_open or TRACE in self._asked):
            parts.append(f"trace {facts[TRACE]}")
        return parts
