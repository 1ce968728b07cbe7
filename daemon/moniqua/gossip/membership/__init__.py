"""Who is in the fleet, which of them a node links to, and how a newcomer catches up."""
