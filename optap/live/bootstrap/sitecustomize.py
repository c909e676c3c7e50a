"""Python imports this at start-up, because `optap run` puts its folder on PYTHONPATH.

Any interpreter may meet it, however old and with or without optap, so it uses only the oldest syntax.
"""

import os
import sys

_WARNED = "OPTAP_RUN_WARNED"


def _run_the_hidden_sitecustomize():
    # type: () -> None
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _start():
    # type: () -> None
    try:
        if sys.version_info < (3, 11):
            raise ImportError("optap needs Python 3.11 or later")
        from optap.live import isolation

        isolation.install()  # first, since it changes how the rest is imported
        from optap.live import boot

        boot.start()
    except Exception as error:
        if sys.stderr and os.environ.get(_WARNED) != sys.executable:
            os.environ[_WARNED] = sys.executable  # so that its children do not say it again
            fix = "; install optap for that interpreter" if isinstance(error, ImportError) else ""
            sys.stderr.write("optap: warning: %s runs unobserved: %s%s\n" % (sys.executable, error, fix))


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        _start()
