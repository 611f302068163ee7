"""Messages between a caller and its child, in files: unlike a pipe, a path reaches any kind of process on any OS."""

import pickle
from pathlib import Path
from typing import Any


class Mailbox:
    def __init__(self, folder: Path, *, is_caller: bool) -> None:
        """The caller's comes first, and empties the files."""
        files = [(folder / name).open("w+b" if is_caller else "r+b", buffering=0) for name in ("requests", "replies")]
        self._outgoing, self._incoming = files if is_caller else reversed(files)

    def send(self, message: object) -> None:
        self._outgoing.write(pickle.dumps(pickle.dumps(message)))  # The outer one tells when all of it is there.

    def receive(self) -> Any:
        """None if there is no message yet."""
        position = self._incoming.tell()
        try:
            data = pickle.load(self._incoming)
        except (EOFError, pickle.UnpicklingError):
            self._incoming.seek(position)
            return None
        return pickle.loads(data)

    def close(self) -> None:
        self._outgoing.close()
        self._incoming.close()
