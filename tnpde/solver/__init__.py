"""Problems, solvers, training and the public verbs."""
