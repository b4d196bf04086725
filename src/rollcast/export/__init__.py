"""A saved policy or model as a file that runs without rollcast.

1. `units.py` makes the run into one JAX function, a step, with named inputs and outputs.
2. `tracing.py` traces that step and its loops, and works out all that no input affects.
3. `primitives.py` rewrites each JAX primitive that is left as simple operations on arrays.
   Support for a new primitive goes there.
4. The result is a `Program` (`program.py`). `onnx_file.py` writes it as an ONNX graph, and
   `c_code.py` as C statements, which `c_files.py` and `fmu.py` put into files. Both use
   `strides.py` to find the transposes, broadcasts and slices among a node's operands.
"""
