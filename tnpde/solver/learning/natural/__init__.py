"""Natural gradient descent with optimal sampling."""
