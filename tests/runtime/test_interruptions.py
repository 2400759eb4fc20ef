"""Neither Ctrl-C nor a fork during the first call leaves a process broken."""

import os
import threading
import time

import pytest
import torch

from opreg import registry
from support import python

# Each child of this process is interrupted at one import of its first call.
INTERRUPTED = """
import os, sys, torch, opreg
from opreg.parity import matrix

class Interrupter:
    def __init__(self, module):
        self.module = module
    def find_spec(self, name, *_):
        if name == self.module:
            sys.meta_path.remove(self)
            raise KeyboardInterrupt

def state():
    opreg.act_and_mul(torch.ones(2, 16))
    cells = sorted({cell.row for cell in matrix.cells()})
    return cells, str(opreg.act_and_mul.explain(torch.ones(2, 16))), opreg.registry.get("triple")(torch.ones(1)).item()

for module in sys.argv[1:]:
    if not os.fork():
        sys.meta_path.insert(0, Interrupter(module))
        try:
            opreg.act_and_mul(torch.ones(2, 16))
        except KeyboardInterrupt:
            print(repr(state()), flush=True)
        os._exit(0)
    os.wait()
print(repr(state()))
"""
PLUGIN = """
import torch
from opreg import Case, OpSpec, registry

def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3

registry.declare(OpSpec("triple", triple, primary="x", cases=[Case("plain", lambda inputs: {"x": inputs.normal(2)})]))
import tripler.kernels
import tripler.more
"""
KERNELS = """
from opreg import registry
registry.implement("triple", backend="tripler")(lambda x: x + x + x)
"""


def test_a_call_after_ctrl_c_finds_every_backend(tmp_path):
    (package := tmp_path / "tripler").mkdir()
    for name, text in {"__init__": PLUGIN, "kernels": KERNELS, "more": ""}.items():
        (package / f"{name}.py").write_text(text)
    (metadata := tmp_path / "tripler-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: tripler\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[opreg.backends]\ntripler = tripler\n")
    modules = ["opreg_cpp", "opreg_cpp.norm", "opreg_native.rows", "opreg_torch.rope", "tripler.more", "tvm_ffi"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = python("-c", INTERRUPTED, *modules, PYTHONPATH=path)
    *interrupted, undisturbed = done.stdout.splitlines()
    assert interrupted == [undisturbed] * len(modules), done.stderr
    assert "skipping" not in done.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_a_thread_that_prepares_a_kernel(scratch_registry):
    has_begun, lock = threading.Event(), threading.Lock()

    def prepare(call):
        with lock:
            has_begun.set()
            time.sleep(0.3)

    registry.implement("act_and_mul", backend="slow", prepare=prepare)(lambda _, x: x[:, :4].clone())
    thread = threading.Thread(target=registry.get("act_and_mul", backend="slow"), args=[torch.ones(2, 8)])
    thread.start()
    has_begun.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


FORK_UNDER_A_FILE_LOCK = """
import os, sys, threading, time, torch, opreg
has_begun = threading.Event()

def prepare(call):
    from filelock import FileLock
    with FileLock(sys.argv[1]):
        has_begun.set()
        time.sleep(0.3)

opreg.registry.implement("act_and_mul", backend="slow", prepare=prepare)(lambda _, x: x[:, :4].clone())
operator = opreg.registry.get("act_and_mul", backend="slow")
threading.Thread(target=operator, args=[torch.ones(2, 8)]).start()
has_begun.wait()
if not os.fork():
    os._exit(operator(torch.ones(2, 8)).numel())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_lets_the_thread_that_it_waits_for_release_a_file_lock(tmp_path):
    done = python("-c", FORK_UNDER_A_FILE_LOCK, tmp_path / "build.lock", timeout=90)
    assert done.stdout == "8\n", done.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_a_kernels_first_run(scratch_registry):
    lock, has_begun = threading.Lock(), threading.Event()

    @registry.implement("act_and_mul", backend="compiling")
    def kernel(x):
        with lock:
            has_begun.set()
            time.sleep(0.3)
        return x[:, :4].clone()

    thread = threading.Thread(target=registry.get("act_and_mul", backend="compiling"), args=[torch.ones(1, 8)])
    thread.start()
    assert has_begun.wait(30)
    if not (child := os.fork()):
        os._exit(lock.locked())
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_prepare_itself_may_fork(scratch_registry):
    def prepare(call):
        if not (child := os.fork()):
            os._exit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    registry.implement("act_and_mul", backend="forking", prepare=prepare)(lambda status, x: x[:, :4] * status)
    assert registry.get("act_and_mul", backend="forking")(torch.ones(1, 8)).tolist() == [[3] * 4]
