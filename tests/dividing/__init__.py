"""Random models with hidden ties between rows and hidden state, trained plainly and divided."""
