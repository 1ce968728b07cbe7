"""The fleet's record, how it spreads, and what follows from it about whose data is in the model."""
