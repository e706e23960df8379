"""One device's training, spread over the ranks."""
