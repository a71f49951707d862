"""The options of `with_options` that a worker applies. They go with each submission, so a resume can change them."""

import base64
from dataclasses import astuple, dataclass
from typing import Self

from funcgraph_dist.calls import inherit
from funcgraph_dist.calls.author import Author
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.types import RetryPolicy, TimeoutPolicy


@dataclass(frozen=True)
class Overrides:
    retry_policy: tuple[RetryPolicy, ...] | None = None
    timeout: TimeoutPolicy | None = None

    def encode(self, caller: Author) -> str:
        """One word. It names the caller, which is consulted about a `retry_on` function."""
        retry = None if self.retry_policy is None else inherit.describe(self.retry_policy, None)
        timeout = self.timeout and astuple(self.timeout)
        return base64.b64encode(pack([retry, timeout, caller.name if caller.depth else ""])).decode()

    @classmethod
    def decode(cls, word: str, attempt: Author) -> Self:
        retry, timeout, caller = unpack(base64.b64decode(word))
        if retry:
            retry, _ = inherit.rebuild(retry, attempt.host.consulting, attempt.journal.run_id, caller, attempt.name)
        if timeout:
            timeout = TimeoutPolicy(run_timeout=timeout[0], idle_timeout=timeout[1], refresh_on=timeout[2])
        return cls(retry, timeout)
