"""gRPC, TLS and plain HTTP. Nothing else in the package touches a socket."""

import os

# gRPC would log every failed handshake. Our own log reports it once, with the fix.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
