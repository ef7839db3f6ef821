"""tnpde beside other methods and libraries, in one run."""
