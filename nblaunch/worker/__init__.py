"""The life of a rank: its process, its tasks and their replies."""
