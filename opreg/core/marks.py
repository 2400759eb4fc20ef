"""How a device tells the host that it lost a write, without either waiting for the other.

Each operator has a byte of two words in pinned host memory. A kernel stores 1 there when it meets bad input, and every
eager call looks at the words. A device that cannot reach that memory, such as a TPU, keeps a flag of its own, which
only `check_writes` reads.
"""

import os
import threading

import torch
from torch import Tensor

from opreg.core.errors import InvalidInputError

BYTES = 16


class Marks:
    def __init__(self) -> None:
        self._retired: list[Tensor] = []  # prepared kernels still have their addresses
        self._names: dict[str, int] = {}
        self.reset()

    def reset(self) -> None:
        """A forked child needs this, since pinned memory is not mapped there."""
        self._lock = threading.RLock()
        self._gpus: dict[torch.device, Tensor] = {}  # the memory as each sees it
        self._flags: dict[tuple[str, torch.device], Tensor] = {}
        self._allocate(is_pinned=False)

    def of(self, op: str, device: torch.device) -> Tensor:
        """The operator's byte, as a CPU tensor whose address a kernel on `device` may write."""
        with self._lock, torch.inference_mode(False):
            if device.type == "cuda" and device not in self._gpus and torch.cuda.is_available():
                if not self._gpus:
                    self._allocate(is_pinned=True)
                storage = torch._C._construct_storage_from_data_pointer(self._memory.data_ptr(), device, 2 * BYTES)
                self._gpus[device] = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            return self._memory[self._place(op)]

    def leave(self, op: str, is_lost: Tensor) -> None:
        """Mark the operator if any element of `is_lost` is true. This does not wait for its device."""
        device, any_lost = is_lost.device, is_lost.any()
        if device.type == "cuda":
            self.of(op, device)
            pair = self._gpus[device][self._place(op) - BYTES :: BYTES]
            pair.index_fill_(0, any_lost.long(), 1)
        elif device.type == "cpu":
            if any_lost:
                self.of(op, device).fill_(1)
        elif device.type != "meta":
            self._flags[op, device] = any_lost | self._flags.get((op, device), False)

    def report_seen(self) -> None:
        """For a call that finds one of `words` set. A capture must not wait, and leaves that to the next call."""
        if not (self._gpus and torch.cuda.is_current_stream_capturing()):
            self.report()

    def report(self) -> None:
        for device in list(self._gpus):  # also so that a kernel that is still running does not mark anew
            torch.cuda.synchronize(device)
        with self._lock:
            seen, self.words[0], self.words[1] = bytes(self.words), 0, 0
            flags, self._flags = self._flags, {}
        ops = {op for op, byte in self._names.items() if seen[byte]} | {op for (op, _), flag in flags.items() if flag}
        if ops:
            raise InvalidInputError(
                f"{', '.join(sorted(ops))}: an earlier call lost a write on the device. A slot or block was out of "
                "range or missing, copies conflicted, or a scale was not positive and finite. To find that call, set "
                "OPREG_CHECK_INDICES=1"
            )

    def _place(self, op: str) -> int:
        return BYTES + self._names.setdefault(op, len(self._names) % BYTES)

    def _allocate(self, is_pinned: bool) -> None:
        """The second half has the marks. `leave` must store somewhere in any case, and so the first takes the rest."""
        with torch.inference_mode(False):
            self._memory = torch.zeros(2 * BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        self._retired.append(self._memory)
        self.words = self._memory.numpy()[BYTES:].data.cast("Q")


marks = Marks()
os.register_at_fork(after_in_child=marks.reset)


def check_writes() -> None:
    """Wait for the devices, and raise if one of them has lost a write since the last report.

    A GPU cannot raise, so it skips a write to a slot or block that does not exist, and leaves a mark. The next eager
    call of an operator that sees the mark raises too. Call this where no such call follows, as after a graph's replay.

    Raises:
        InvalidInputError: It names the operators. Each loss is reported once.

    Examples:
        >>> import opreg
        >>> opreg.check_writes()
    """
    marks.report()


def skip_mark(op: str, device: torch.device) -> Tensor:
    """The byte that a kernel of `op` sets to 1 when it loses a write. Fetch it in `prepare`.

    It is a CPU tensor, but its address is valid on `device` too.
    """
    return marks.of(op, device)
