"""Merging and checking a run's config."""

import hashlib
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.types import CONF, Config, check_count

WITHOUT = "resume_without"
_TOP_LEVEL = {CONF, "metadata", "tags", "callbacks", "run_name", "run_id", "recursion_limit", "max_concurrency"}


def merge(*configs: Mapping[str, Any] | None) -> Config:
    """Later configs win. As in LangGraph, a key that is not known at the top counts as one of `configurable`."""
    merged: Config = {CONF: {}, "metadata": {}, "tags": []}
    for config in configs:
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(f"A config must be a dict, not a {type(config).__name__}.")
        for key, value in (config or {}).items():
            if value is None:
                continue
            if key in (CONF, "metadata"):
                if not isinstance(value, Mapping):
                    raise TypeError(f"config[{key!r}] must be a dict, not a {type(value).__name__}.")
                merged[key].update(value)
            elif key == "tags":
                merged[key] += [tag for tag in value if tag not in merged[key]]
            else:
                (merged if key in _TOP_LEVEL else merged[CONF])[key] = value
    for name in ("max_concurrency", "recursion_limit"):
        if name in merged:
            check_count(merged[name], name, high=2**63)
    if (choice := merged[CONF].get("on_replay_mismatch")) not in (None, "reuse", "rerun"):
        raise ValueError(f"on_replay_mismatch must be 'reuse' or 'rerun', not {choice!r}.")
    without = merged[CONF].get(WITHOUT)
    is_names = isinstance(without, list | tuple | set) and all(isinstance(name, str) for name in without)
    if not (is_names or isinstance(without, bool | None)):
        raise ValueError(f"{WITHOUT} must be a list of names, as in ['context'], or True for all.")
    if not isinstance(key := merged[CONF].get("fairness_key"), str | int | UUID | None):
        raise TypeError(f"fairness_key must be a string, a whole number or a UUID, not a {type(key).__name__}.")
    return merged


def tenant_of(config: Config, cipher: Cipher) -> str | None:
    """The word under which runs with this `fairness_key` take their turns."""
    key = config[CONF].get("fairness_key")
    if key is None:
        return None
    return "~" + cipher.keyed(hashlib.sha256(str(key).encode(errors="surrogatepass")).digest()[:10]).hex()


def for_tasks(config: Config) -> Config:
    """A waiver is for one resume. A task that handed its config on would otherwise waive for other runs too."""
    return config | {CONF: {key: value for key, value in config[CONF].items() if key != WITHOUT}}
