"""Between a backend's own counter ids and the global ones."""

from __future__ import annotations

from instrument.errors import UsageError


class CounterIdMap:
    def __init__(self) -> None:
        self.owners: dict[int, tuple[str, int]] = {}
        self.global_ids: dict[tuple[str, int], int] = {}

    def register(self, global_id: int, backend: str, local_id: int) -> None:
        self.owners[global_id] = backend, local_id
        self.global_ids[backend, local_id] = global_id

    def global_id(self, backend: str, local_id: int) -> int:
        if (backend, local_id) not in self.global_ids:
            raise UsageError(f"{backend} has no counter {local_id}")
        return self.global_ids[backend, local_id]

    def local_id(self, global_id: int) -> tuple[str, int]:
        """The backend, and its own id."""
        if global_id not in self.owners:
            raise UsageError(f"no backend has the counter {global_id}")
        return self.owners[global_id]
