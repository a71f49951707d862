"""Values as bytes: exact types, the same bytes in every process, and no code run on the say of data."""

from funcgraph_dist.codec.decode import loads
from funcgraph_dist.codec.encode import dumps, dumps_error, fingerprint
from funcgraph_dist.codec.exceptions import remote_traceback
from funcgraph_dist.codec.kinds import register_type
from funcgraph_dist.codec.names import module_name
from funcgraph_dist.codec.standard import encode_as_dict
from funcgraph_dist.codec.view import plain
from funcgraph_dist.codec.wire import MAX_BYTES, MAX_DEPTH

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "dumps",
    "dumps_error",
    "encode_as_dict",
    "fingerprint",
    "loads",
    "module_name",
    "plain",
    "register_type",
    "remote_traceback",
]
