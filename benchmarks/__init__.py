"""Speed and accuracy of d2py beside other engines. Run `python -m benchmarks --help`."""
