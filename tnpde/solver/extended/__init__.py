"""What is built on linear solves: time, eigenvalues, semilinear terms and gradients."""
