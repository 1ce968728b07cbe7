"""The protocol between nodes, with no sockets, clocks or files. Start reading at core.py."""
