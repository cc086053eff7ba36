"""The demos' made-up world: real media files, questions about them, and a small untrained model."""
