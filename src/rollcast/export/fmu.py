"""A step as a Functional Mock-up Unit: FMI 2.0 co-simulation, with its sources."""

import hashlib
import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree as xml

import numpy as np

from rollcast.core.errors import RollcastError, warn
from rollcast.core.visible import visible
from rollcast.data.logs.columns import standard
from rollcast.export.c_files import identifier, rendered, source_and_header
from rollcast.export.ports import ports_of
from rollcast.export.units import Column, Unit

SECONDS = {
    "ms": 1e-3,
    "min": 60,
    "minutes": 60,
    "h": 3600,
    "hours": 3600,
    "d": 86400,
    "days": 86400,
}
_SUFFIXES = {"target": "_target", "applied": "_applied", "start": "_start"}
_PLATFORMS = {"darwin": ("darwin", "dylib"), "win32": ("win", "dll")}
_PLACES = "const unsigned *", "size_t"
_NONE = "p2 ? FAILED : OK"  # there is no variable of its type
# Each function, its parameters after the instance, and what it returns.
_IDLE = [
    ("SetDebugLogging", ["int", "size_t", "const void *"], "OK"),
    ("Terminate", [], "OK"),
    *((f"Get{kind}", [*_PLACES, "void *"], _NONE) for kind in ("Boolean", "String")),
    *(
        (f"Set{kind}", [*_PLACES, "const void *"], _NONE)
        for kind in ("Integer", "Boolean", "String")
    ),
    ("SerializedFMUstateSize", ["void *", "size_t *"], "FAILED"),
    ("SerializeFMUstate", ["void *", "char *", "size_t"], "FAILED"),
    ("DeSerializeFMUstate", ["const char *", "size_t", "void **"], "FAILED"),
    ("GetDirectionalDerivative", [*_PLACES, *_PLACES, "const double *", "double *"], "FAILED"),
    ("SetRealInputDerivatives", [*_PLACES, "const int *", "const double *"], "FAILED"),
    ("GetRealOutputDerivatives", [*_PLACES, "const int *", "double *"], "FAILED"),
    ("CancelStep", [], "FAILED"),
    *(
        (f"Get{kind}Status", ["int", "void *"], "DISCARD")
        for kind in ("", "Real", "Integer", "Boolean", "String")
    ),
]


class Variable(NamedTuple):
    name: str
    causality: str
    column: Column
    start: float  # NaN for an input that need not be given


def fmu_file(unit: Unit, stem: str) -> bytes:
    name, variables = identifier(stem), _variables(unit)
    seconds = (unit.step_time or 1) * SECONDS.get(standard(unit.time_unit), 1)
    sources = source_and_header(unit, name)
    guid = hashlib.sha256(repr((sources, variables)).encode()).hexdigest()[:32]
    sizes = accumulate((one.size for one in unit.inputs.values()), initial=0)
    sources[main := f"{name}_fmu.c"] = rendered(
        "fmu.c",
        unit,
        name,
        places=dict(zip([*unit.inputs, unit.output[0]], sizes, strict=True)),
        starts=[one.start for one in variables],
        **{"seconds": seconds, "guid": guid, "idle": _IDLE},
    )
    members = {"modelDescription.xml": _description(unit, name, guid, seconds, variables)}
    members |= {f"sources/{file}": text.encode() for file, text in sources.items()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file, content in (members | _binary(sources, main, name)).items():
            (entry := zipfile.ZipInfo(file)).external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _variables(unit: Unit) -> list[Variable]:
    """In the order of their value references. Where names clash, a column keeps its own."""
    sockets, found = [*unit.inputs.items(), unit.output], []
    columns = {column.name for _, socket in sockets for column in socket.columns}
    taken: set[str] = set()
    for port, socket in sockets:
        causality = {"start": "parameter", unit.output[0]: "output"}.get(port, "input")
        for row, column in ((row, one) for row in range(socket.rows) for one in socket.columns):
            added = _SUFFIXES.get(port, f"_ahead{row}" * bool(row))
            name = _text(column.name + added)
            while name in taken or (added and name in columns):
                name += "_"
            taken.add(name)
            start = np.nan if row or port == "applied" else column.usual
            found.append(Variable(name, causality, column, float(start)))
    return found


def _description(unit: Unit, name: str, guid: str, step: float, variables: list[Variable]) -> bytes:
    about = {"fmiVersion": "2.0", "modelName": name, "guid": guid, "generationTool": "rollcast"}
    root = xml.Element("fmiModelDescription", about)
    can = "canHandleVariableCommunicationStepSize", "canNotUseMemoryManagementFunctions"
    abilities = dict.fromkeys([*can, "canGetAndSetFMUstate"], "true")
    kind = xml.SubElement(root, "CoSimulation", abilities, modelIdentifier=name)
    xml.SubElement(xml.SubElement(kind, "SourceFiles"), "File", name=f"{name}_fmu.c")
    if units := sorted({_text(one.column.unit) for one in variables} - {""}):
        xml.SubElement(root, "UnitDefinitions").extend(xml.Element("Unit", name=u) for u in units)
    xml.SubElement(
        root, "DefaultExperiment", stopTime=repr(100.0 * step), stepSize=repr(1.0 * step)
    )
    listed, outputs = xml.SubElement(root, "ModelVariables"), []

    def add(name: str, causality: str, description: str, kind: str, **more: str) -> None:
        variability = {"parameter": "fixed", "input": "continuous"}.get(causality, "discrete")
        own = {"name": name, "valueReference": str(len(listed)), "description": _text(description)}
        own |= {"causality": causality, "variability": variability}
        xml.SubElement(xml.SubElement(listed, "ScalarVariable", own), kind, more)
        outputs.extend([str(len(listed))] * (causality == "output"))

    for one in variables:
        more = {"unit": _text(one.column.unit)} if one.column.unit else {}
        if one.causality != "output":
            more["start"] = "NaN" if np.isnan(one.start) else repr(one.start)
        add(one.name, one.causality, str(one.column), "Real", **more)
    if flags := ports_of(unit).outputs.get("flags"):
        own = "flags"
        while own in (one.name for one in variables):
            own += "_"
        add(own, "output", flags.holds, "Integer")
    structure = xml.SubElement(root, "ModelStructure")
    # Once it runs, an output changes only in a step.
    for title, more in (("Outputs", {"dependencies": ""}), ("InitialUnknowns", {})):
        xml.SubElement(structure, title).extend(
            xml.Element("Unknown", more, index=i) for i in outputs
        )
    xml.indent(root)
    return xml.tostring(root, "UTF-8", xml_declaration=True)


def _text(text: str) -> str:
    return visible(text).replace("\n", " ").replace("\t", " ")


def _binary(sources: dict[str, str], main: str, name: str) -> dict[str, bytes]:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        warn(f"there is no C compiler '{compiler[0]}', so the FMU has sources and no binary")
        return {}
    system, suffix = _PLATFORMS.get(sys.platform, ("linux", "so"))
    with tempfile.TemporaryDirectory() as folder:
        for file, text in sources.items():
            Path(folder, file).write_bytes(text.encode())
        command = [*compiler, "-std=c99", "-O1", "-shared", "-fPIC", main, "-o", "built.bin", "-lm"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RollcastError(f"{compiler[0]} could not build the FMU: {result.stderr[-2000:]}")
        return {f"binaries/{system}64/{name}.{suffix}": Path(folder, "built.bin").read_bytes()}
