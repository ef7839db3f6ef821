"""Problems with known answers, and references that share no code with tnpde."""
