"""One generator for each family of operators. Taught in :doc:`/doc/kernels/network`."""
