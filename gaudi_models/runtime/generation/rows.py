"""The new tokens of a batch, on the host, each row ending at its own stop token."""

from collections.abc import Callable, Collection

from torch import Tensor

# Sees a prompt's index and its new tokens, and says whether the last of them completes a stop string.
Ends = Callable[[int, list[int]], bool]


class Rows:
    def __init__(self, batch_size: int, stop_token_ids: Collection[int], ends: Ends | None = None) -> None:
        self.token_ids: list[list[int]] = [[] for _ in range(batch_size)]
        self.stopped = [False] * batch_size
        self._stop_token_ids, self._ends = frozenset(stop_token_ids), ends
        self._unread: list[Tensor] = []

    def append(self, tokens: Tensor) -> None:
        """Keeps one step's tokens [B] without waiting for the device."""
        self._unread.append(tokens)

    def read(self) -> None:
        """Fetches the steps appended since the last read. What follows a row's stop token is dropped."""
        for tokens in self._unread:
            for row, token in enumerate(tokens.tolist()):
                if not self.stopped[row]:
                    self.token_ids[row].append(token)
                    spelt = self._ends is not None and self._ends(row, self.token_ids[row])
                    self.stopped[row] = spelt or token in self._stop_token_ids
        self._unread.clear()
