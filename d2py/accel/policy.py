"""What the example accelerator tells the quantizer. Taught in :doc:`/doc/accelerators/backend`."""

from dataclasses import replace

from d2py.cpu import POLICY as CPU

# It has one scale for each tensor, no zero points and no floats. Calibration runs on the CPU.
POLICY = replace(CPU, zero_points=False, channel_scales=False, has_floats=False, narrowing=None)
