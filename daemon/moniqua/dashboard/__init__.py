"""One read-only page of the fleet, served on loopback."""
