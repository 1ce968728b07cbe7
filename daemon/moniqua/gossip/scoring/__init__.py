"""The fleet's score on held-out data, its best model, and the verdict on a job."""
