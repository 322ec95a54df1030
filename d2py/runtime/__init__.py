"""Running a built model. Needs TVM's runtime and NumPy only."""

from d2py.runtime.model import Model, TensorSpec

__all__ = ["Model", "TensorSpec"]
