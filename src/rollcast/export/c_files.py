"""A step as a C99 source and header, and the self-test that goes beside a controller's."""

import re
import textwrap
from collections.abc import Iterable
from functools import cache

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.guards.dropouts import PATIENCE
from rollcast.controllers.guards.flags import MEANINGS
from rollcast.core.trees import cast
from rollcast.core.visible import visible
from rollcast.export.c_code import Code
from rollcast.export.c_tables import literal
from rollcast.export.ports import ports_of
from rollcast.export.units import Unit
from rollcast.runs.checksums import BLANK_CHECKSUM, with_checksum


def identifier(stem: str) -> str:
    """Return a name that C accepts, made from the name of a file."""
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return name if name[:1].isalpha() else f"rollcast_{name}"


def source_and_header(unit: Unit, stem: str) -> dict[str, str]:
    """Return the text of both files, by their names."""
    code = Code(unit.program, unit.dtype)
    memory = code.copy(unit.program.outputs[0], "memory->values")
    output, flags = map(code.element, unit.program.outputs[1:])
    loads = []
    for number, (name, socket) in enumerate(unit.inputs.items(), 1):  # node 0 is the memory
        value = f"{name}[i]"
        if socket.frame and socket.size:
            centre = code.tables.name(np.array(socket.frame.centre), "double")
            scale = code.tables.name(np.array(socket.frame.scale), "double")
            value = f"({value} - {centre}[i]) / {scale}[i]"
        loads.append((name, socket.size, code.starts[number], value))
    source = render(
        "step.c", unit, stem, code=code, loads=loads, memory=memory, output=output, flags=flags
    )
    header = render("step.h", unit, stem, real=code.real, flags=MEANINGS)
    return {f"{stem}.c": source, f"{stem}.h": header}


def self_test(
    unit: Unit, stem: str, steps: int = 64, tolerance: float = 1e-4, blurrings: int = 32
) -> dict[str, str]:
    """Return a C program that replays what the live step did, and compares the compiled one.

    An action may differ by `tolerance` times its range. A loop of high gain amplifies rounding, so
    it may also differ by twice the most that it has so far, in some replays whose inputs are
    changed in their sixth digit.
    """
    inputs = _made_up_inputs(unit, steps)
    scaled = [
        socket.frame.scaled(inputs[name]) if socket.frame else inputs[name]
        for name, socket in unit.inputs.items()
    ]

    def advance(memory: Array, given: list[Array]) -> tuple[Array, list[Array]]:
        memory, action, flags = unit.step(memory, *given)
        return memory, [action, jnp.asarray(flags)]

    blank_memory, rows = cast((np.zeros(unit.memory), scaled), np.float32)
    replay = jax.jit(lambda rows: jax.lax.scan(advance, blank_memory, rows)[1])
    actions, flags = map(np.asarray, replay(rows))
    rng, by_rounding = np.random.default_rng(0), np.zeros(actions.shape)
    for _ in range(blurrings):
        blurred = [values * (1 + 1e-5 * rng.uniform(-1, 1, values.shape)) for values in scaled]
        differences = np.abs(replay(cast(blurred, np.float32))[0] - actions)
        by_rounding = np.maximum(by_rounding, np.maximum.accumulate(differences))
    spans = np.array([column.span for column in unit.output[1].columns])
    tables = {name: values.tolist() for name, values in inputs.items() if values.size}
    tables["action"] = actions.tolist()
    tables["flags"] = flags[:, None].tolist()
    tables["tolerance"] = np.maximum(tolerance * spans, 2 * by_rounding).tolist()
    return {f"{stem}_test.c": render("test.c", unit, stem, tables=tables, steps=steps)}


def _made_up_inputs(unit: Unit, steps: int) -> dict[str, Float[np.ndarray, "steps _"]]:
    """Return small waves about the usual values, so that the self-test gives away no log.

    Halfway, the actuators stop reporting. Near the end, a sensor fails until the action is held.
    """
    time = np.arange(steps)[:, None]
    inputs = {}
    for number, (name, socket) in enumerate(unit.inputs.items()):
        usual = np.tile([column.usual for column in socket.columns], socket.rows)
        spans = [column.span for column in socket.columns] * socket.rows
        waves = np.sin(time / (5 + number) + np.arange(socket.size))
        inputs[name] = usual + 0.1 * waves * (socket.frame.scale if socket.frame else spans)
    inputs["applied"][steps // 2 :] = np.nan
    inputs["observation"][-PATIENCE - 8 : -4, 0] = np.nan
    return inputs


def render(template: str, unit: Unit, stem: str, **context: object) -> str:
    """Return a filled template, under a checksum that shows whether it is edited later."""
    name = identifier(stem)
    context |= {"unit": unit, "ports": ports_of(unit), "stem": stem}
    text = _templates().get_template(template).render(context, name=name, NAME=name.upper())
    marked = f"/* Written by rollcast export. {BLANK_CHECKSUM} */\n{text}"
    return with_checksum(marked.encode()).decode()


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rollcast.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(comment=_comment, literal=literal, listed=_listed)
    return templates


def _comment(text: object) -> str:
    """Return one line that can neither end a comment nor, by a trigraph, join the next line."""
    line = visible(str(text)).replace("\n", "\\n").replace("\t", " ")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line)


def _listed(entries: Iterable[str]) -> str:
    return textwrap.fill(", ".join(entries), 100, subsequent_indent="    ", break_on_hyphens=False)
