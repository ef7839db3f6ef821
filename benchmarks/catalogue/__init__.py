"""Problems with independent references, for the tests and the benchmarks alike."""
