"""`optap ps`."""

from __future__ import annotations

import json
import shlex
from contextlib import suppress

import psutil

from optap.cli.options import JsonOption
from optap.cli.tables import Row, print_table, say, terminal
from optap.live import client
from optap.live.protocol import model_label

_ANSWER_TIMEOUT_S = 20


def ps(as_json: JsonOption = False) -> None:
    """List the processes that can be reached, and their models."""
    processes = _processes()
    if as_json:
        print(json.dumps({"processes": processes}, indent=2))
        return
    console = terminal()
    if not processes:
        say(console, "No process listens. Start one with `optap run -- COMMAND`, or call optap.listen().")
        return
    rows = [
        [row["pid"], row["parent_pid"], name, shlex.join(row["command"])]
        for row in processes
        for name in [model_label(model["name"], model["hash"]) for model in row["models"]] or [""]
    ]
    print_table(console, "Processes", [">pid", ">parent", "model", "command"], rows)
    for row in processes:
        if row["error"]:
            say(console, f"Process {row['pid']}: {row['error']}")


def _processes() -> list[Row]:
    peers = client.connect(client.listening_pids(), _ANSWER_TIMEOUT_S)
    replies = dict(client.ask(peers, {"ask": "describe"}))
    rows = []
    for peer in peers:
        peer.close()
        with suppress(psutil.Error):  # it has just ended
            if peer in replies or peer.refusal:
                process = psutil.Process(peer.pid)
                facts = {"pid": peer.pid, "parent_pid": process.ppid(), "command": process.cmdline()}
                models = replies.get(peer, {}).get("models", [])
                rows.append({**facts, "models": models, "error": peer.refusal})
    return rows
