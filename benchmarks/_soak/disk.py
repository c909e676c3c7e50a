"""A disk that the soak can fill without filling the machine's."""

import errno
import resource
import subprocess
from contextlib import contextmanager, suppress

import psutil

_SIZE_MB = 256


@contextmanager
def small_disk(folder):
    """Mount a tmpfs on the new `folder` if this user may. Otherwise a limit on file sizes stands in."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={_SIZE_MB}m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        yield SizeLimit(folder)
        return
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Tmpfs:
    name = f"a tmpfs of {_SIZE_MB} MB"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, master):
        ballast = self.folder / "ballast"
        try:
            with ballast.open("wb", buffering=0) as file:
                for _ in range(_SIZE_MB + 2):
                    file.write(bytes(2**20))
            raise AssertionError(f"{self.folder} took more than its size")
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        try:
            yield
        finally:
            ballast.unlink()


class SizeLimit:
    name = "RLIMIT_FSIZE on the workers"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, master):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._limit(master, (0, usual[1]))
        try:
            yield
        finally:
            self._limit(master, usual)

    def _limit(self, master, limits):
        for worker in master.children():
            with suppress(psutil.NoSuchProcess):
                worker.rlimit(resource.RLIMIT_FSIZE, limits)
