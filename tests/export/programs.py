"""A JAX function of four numbers as an exported step, which is run in C and in ONNX."""

import ctypes
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from exported import STRICT

from rollcast.export.c_files import source_and_header
from rollcast.export.onnx_file import onnx_file
from rollcast.export.ports import ports_of
from rollcast.export.units import Column, Socket, Unit


def flat(results):
    return jnp.concatenate([jnp.float32(leaf).ravel() for leaf in jax.tree.leaves(results)])


def unit_of(function):
    def socket(size):
        return Socket((Column("x", "", 0.0),) * size)

    def step(memory, x, applied):
        return memory, flat(function(x)), 0.0

    size = jax.eval_shape(step, *np.zeros((3, 4), np.float32))[1].size
    inputs = {"observation": socket(4), "applied": socket(1)}
    return Unit(step, 1, inputs, ("action", socket(size)), np.float32, None, "steps")


def c_source(unit):
    return source_and_header(unit, "all")["all.c"]


def onnx_bytes(unit):
    return onnx_file(unit, ports_of(unit, onnx=True))


def in_onnx(unit, inputs):
    session = onnxruntime.InferenceSession(onnx_bytes(unit))
    return session.run(None, {"observation": inputs, "memory": inputs[:, :1]})[0]


def in_c(unit, inputs, folder):
    for name, text in source_and_header(unit, "all").items():
        (folder / name).write_text(text)
    command = ["cc", *STRICT, "-shared", "-fPIC", "all.c", "-o", "all.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    library, memory = ctypes.CDLL(folder / "all.so"), (ctypes.c_float * 1)()
    found = np.zeros((len(inputs), unit.output[1].size))
    for given, row in zip(inputs.astype(float), found, strict=True):
        library.all_step(memory, given.ctypes, None, row.ctypes)
    return found
