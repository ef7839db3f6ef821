"""What is built on linear solves: Newton's method, rough data, derivatives and time."""
