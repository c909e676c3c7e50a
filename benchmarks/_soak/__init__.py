"""The parts of the soak. The underscore keeps them out of the list of benchmarks."""
