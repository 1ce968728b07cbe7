"""What a program calls: the functions, running nodes and the client."""
