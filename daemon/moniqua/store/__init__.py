"""What a daemon keeps on disk: its state folder, checkpoints and history."""
