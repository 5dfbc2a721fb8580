"""Runs each test body against both implementations, on several CPU devices, with strict types."""

import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # They share the cores too.
# With no driver, this check stops JAX from loading its CUDA plugin, whose compiler some tests use.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

import hypothesis
import jax
import pytest
from host import layer

# For examples/ and benchmarks/. It goes last, so that the checkout hides no installed package.
sys.path.append(str(Path(__file__).resolve().parents[1]))

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

LAYER = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for want of a GPU or of cuBLAS",
    )
    parser.addoption(
        "--download",
        action="store_true",
        help="run the tests that download models from the Hugging Face hub",
    )
    parser.addoption(
        "--rocm-extension",
        metavar="PATH",
        help="use this ROCm build in place of the installed extension",
    )
    parser.addoption(
        "--host-kernels",
        choices=layer.VENDORS,
        help="run the native tests alone, on the CPU, with this vendor's lanes and shared memory",
    )
    parser.addoption(
        "--sanitize",
        choices=layer.SANITIZERS,
        help="with --host-kernels: AddressSanitizer and UBSan, or ThreadSanitizer",
    )
    parser.addoption(
        "--multiprocessors",
        type=int,
        default=4,  # So few that small inputs fill the device, and take the paths of large ones.
        help="with --host-kernels: how many the device has",
    )
    parser.addoption(
        "--misalign",
        action="store_true",
        help="with --host-kernels: start every buffer one element past an aligned address",
    )
    parser.addoption(
        "--require-all-kernels",
        action="store_true",
        help="with --host-kernels, and in one process: fail if some kernel never ran",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "native: runs our kernels, on a GPU or the host layer")
    config.addinivalue_line("markers", "host: runs only on the host layer, as its fixture does")
    config.addinivalue_line("markers", "blas: at 64 lanes, would run only the stand-in for BLAS")
    config.addinivalue_line("markers", "mma: needs tensor cores, which 64 lanes lack")
    config.addinivalue_line("markers", "sanitizer(name): runs only under this --sanitize, or None")
    config.addinivalue_line("markers", "model: needs a published model, as its fixture does")
    options = config.option
    if not options.download:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rocm_extension and layer.install(options.rocm_extension).platform != "ROCM":
        raise pytest.UsageError(f"{options.rocm_extension} was not built for ROCm")
    if not options.host_kernels:
        if options.sanitize or options.misalign or options.require_all_kernels:
            raise pytest.UsageError(
                "--sanitize, --misalign and --require-all-kernels need --host-kernels"
            )
        return
    if options.require_all_kernels and config.getoption("numprocesses", None):
        raise pytest.UsageError("--require-all-kernels counts in one process; leave out -n")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        if options.sanitize:
            layer.preload(options.sanitize)
        config.stash[LAYER] = layer.Layer(
            options.host_kernels,
            options.sanitize,
            multiprocessors=options.multiprocessors,
            misalignment=int(options.misalign),
        )
    except RuntimeError as error:
        raise pytest.UsageError(str(error)) from None


def _runs_on(host, item):
    marks = {mark.name: mark.args for mark in item.iter_markers()}
    needs_host = "host" in marks or "host" in item.fixturenames
    if host is None:
        return not needs_host
    if "gpu" in marks or ("sanitizer" in marks and marks["sanitizer"] != (host.sanitizer,)):
        return False
    if marks.keys() & {"blas", "mma"} and host.vendor == "rocm":
        return False
    return "native" in marks or needs_host


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "published" in item.fixturenames:
            item.add_marker("model")
    host = config.stash.get(LAYER, None)
    config.hook.pytest_deselected(items=[item for item in items if not _runs_on(host, item)])
    items[:] = [item for item in items if _runs_on(host, item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """An exported program is lowered already, so it misses cuBLAS only when it runs."""
    try:
        return (yield)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "this program needs cuBLAS" in str(error) and not item.config.option.require_gpu:
            pytest.skip(str(error))
        raise


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("native")
    if needs_gpu and LAYER not in item.config.stash and jax.default_backend() != "gpu":
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("JAX sees no GPU")


@pytest.fixture(scope="session", autouse=True)
def _every_kernel_runs(request):
    yield
    if request.config.option.require_all_kernels:
        unreached = request.config.stash[LAYER].unreached()
        if unreached:
            pytest.fail("\n".join(["no test ran these kernels:", *unreached]), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def _skip_without_cublas(request):
    """Only a product's shapes tell whether it needs cuBLAS, so a test skips when it lowers one."""
    from jax_halfops._core import extension

    def skip(*_):
        pytest.skip(extension.BLAS_OBSTACLE)

    with pytest.MonkeyPatch.context() as patch:
        if extension.BLAS_OBSTACLE and not request.config.option.require_gpu:
            patch.setattr("jax_halfops._dot.native.report_fallback", skip)
        yield


@pytest.fixture(scope="session")
def host(request):
    """The host layer. A test that asks for it runs only with --host-kernels."""
    return request.config.stash[LAYER]


@pytest.fixture(scope="session", params=["xla", pytest.param("native", marks=pytest.mark.native)])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def published(request):
    """Gives the folder that a variable names, or with --download the model's name, or skips."""

    def find(name, variable):
        if not (os.environ.get(variable) or request.config.option.download):
            pytest.skip(f"needs {name}: pass --download, or set {variable} to its folder")
        return os.environ.get(variable) or name

    return find
