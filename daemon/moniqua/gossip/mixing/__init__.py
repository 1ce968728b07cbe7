"""The strategies that decide when a node steps and with whom it averages."""
