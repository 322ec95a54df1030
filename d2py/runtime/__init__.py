"""Running a built model. Needs TVM's runtime and NumPy only."""

from d2py.runtime.model import Model
from d2py.runtime.variants import Signature, TensorSpec

__all__ = ["Model", "Signature", "TensorSpec"]
