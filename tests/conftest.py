import shape_checks  # noqa: F401

# isort: split
import gc
import os
import time
from pathlib import Path

import jax
import jaxtyping
import pytest
import rooms
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits
from toy_systems import QUICK, TANK, Tank, unoptimised_programs

import rollcast

BEGUN = pytest.StashKey()
# These take many thousands of small steps, whose shapes other tests have checked.
LONG_LOOPS = (
    "test_banks.py",
    "test_recovery.py",
    "test_guards.py",
    "test_upsets.py",
    "test_signals.py",
    "test_releases.py",
)
# These run their programs so briefly that optimising them would take longer.
MOSTLY_COMPILING = (
    "export",
    "cli",
    "experiments",
    "extensions",
    "test_both_commands.py",
    "test_design.py",
    "test_learn_by_itself.py",
    "test_model_env.py",
    "test_signals.py",
    "test_units.py",
)
DRAWING = ("report", "experiments", "test_manual.py", "test_mixtures.py", "test_storage.py")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Compiling takes most of the tests' time, so XLA is told to take less trouble over it.

    The flags are those of JAX 0.10; a version that does not know one aborts. `make lowest` runs the
    README with none of them.
    """
    # Tracing makes millions of objects, which the collector would otherwise keep going through.
    gc.set_threshold(50_000)
    # The workers have a core each, so BLAS's own threads would only spin.
    threadpool_limits(1, "blas")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only debuggers read them
    if jax.__version_info__[:2] != (0, 10):
        return
    flags = [
        "--xla_backend_optimization_level=1",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if config.option.markexpr == "not slow":
        # The older emitters compile in half the time, but crash LLVM on one of the slow tests.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same for all the workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(shared_folder):
    """One cache for all the workers and the programs that they start, and never the user's.

    Set ROLLCAST_TEST_CACHE to a folder, to keep it from one run of the tests to the next.
    """
    folder = os.environ.get("ROLLCAST_TEST_CACHE", str(shared_folder / "compiled"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_runtest_setup(item):
    """Checks of shapes cost a quarter of a whole fit, so quick end-to-end tests go without them.

    The tests of the numerical layers keep them, and so does every slow test.
    """
    item.stash[BEGUN] = time.perf_counter()
    place = item.path.relative_to(Path(__file__).parent).parts[0]
    is_end_to_end = place in ("workflows", "export", "cli", "experiments", "test_manual.py")
    is_end_to_end |= place == "extensions" or item.path.name in LONG_LOOPS
    unchecked = is_end_to_end and item.get_closest_marker("slow") is None
    jaxtyping.config.update("jaxtyping_disable", unchecked)
    compiles_most = place in MOSTLY_COMPILING or item.path.name in MOSTLY_COMPILING
    # The inner layers get the precision that public calls give them. A GPU's own has three digits.
    precision = None if item.path.name == "test_devices.py" else "highest"
    jax.config.update("jax_default_matmul_precision", precision)
    jax.config.update("jax_disable_most_optimizations", unchecked and compiles_most)


def pytest_runtest_teardown(item):
    """Each compiled program maps some memory, and at Linux's limit of 65,530 maps XLA crashes."""
    maps = Path("/proc/self/maps")
    has_been_long = time.perf_counter() - item.stash.get(BEGUN, 0.0) > 2  # a look takes 50 ms
    if has_been_long and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def undrawn_figures(request):
    """Figures are always made, but drawing them is left to the report's and the manual's tests."""
    place = request.path.relative_to(Path(__file__).parent).parts[0]
    with pytest.MonkeyPatch.context() as patch:
        if place not in DRAWING and request.path.name not in DRAWING:
            patch.setattr("matplotlib.figure.Figure.savefig", _empty_picture)
        yield


def _empty_picture(figure, buffer, **options):
    buffer.write("<svg/>" if options["format"] == "svg" else b"")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def unoptimised():
    with unoptimised_programs():
        yield


@pytest.fixture(autouse=True)
def healthy_tank():
    Tank.steps, Tank.fail_at, Tank.failure = 0, None, None


@pytest.fixture(scope="session")
def tank_run(tmp_path_factory):
    """An unbroken run of four trials. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("tank") / "run"
    Tank.fail_at = None
    jax.clear_caches()  # unoptimised code rounds differently
    learner = rollcast.learn(rollcast.Task(**TANK), folder, trials=4, **QUICK)
    Tank.steps = 0
    return folder, learner


@pytest.fixture(scope="session")
def room(shared_folder):
    """Gives the run of the room's model, or of a controller for it. Each is made once."""
    base = shared_folder / "room"
    tasks = {"regulator": rooms.HOLD, "predictive": rooms.SAVE, "mpc": rooms.SAVE}
    tasks["pid"] = rooms.HOLD | {"rate_limits": {"u": "20 + d"}}

    def run(name):
        with FileLock(base.with_name(f"room-{name}.lock")):
            if name == "model" and not (base / name).exists():
                rooms.fit_room(base / name)
            elif not (base / name).exists():
                chosen = {"controller": name} if name in ("pid", "mpc") else {}
                rollcast.train(run("model"), rollcast.Task(**tasks[name]), base / name, **chosen)
        return base / name

    return run
