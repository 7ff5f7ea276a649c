"""The messages of a run. Each can be made again from its number, so any copy can be checked."""

import base64
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

HEAD = b'{"n":"%08d","pad":"'
SHIFTS = 1000


@dataclass
class Load:
    count: int
    size: int = 1024
    width: int = 3  # parameters
    binary: bool = False  # random bytes in place of JSON

    @cached_property
    def _noise(self):
        noise = random.Random(0).randbytes(self.size + SHIFTS)
        return noise if self.binary else base64.urlsafe_b64encode(noise)

    def body(self, n):
        head, start = HEAD % n, n % SHIFTS
        return b'%s%s"}' % (head, self._noise[start : start + self.size - len(head) - 2])

    def parameters(self, n):
        first = {"n": n, "kind": "VIP" if n % 2 else "STANDARD", "source": "crm"}
        return first | {f"field{i}": f"value {i} of {n}" for i in range(self.width - len(first))}

    def batches(self):
        """Ranges of numbers, of about a megabyte."""
        step = max(1, min(1000, 2**20 // self.size))
        return (range(start, min(start + step, self.count)) for start in range(0, self.count, step))

    def check(self, copies, decode):
        """`copies` are (body, metadata). Every body is compared, and the parameters of one message in 21, as text."""
        numbers = []
        for body, metadata in copies:
            numbers.append(n := number(body))
            assert body == self.body(n), f"the body of message {n} changed"
            if decode and n % 21 == 0:
                found = decode(metadata)
                for name, value in self.parameters(n).items():
                    assert str(found.get(name)) == str(value), f"message {n} lost its parameter {name}: {found}"
        self.check_numbers(numbers)

    def check_numbers(self, numbers):
        seen = Counter(numbers)
        missing, extra = sum(n not in seen for n in range(self.count)), seen.total() - len(seen)
        assert not missing and not extra, f"of {self.count} messages, {missing} are missing and {extra} came again"


def number(body):
    return int(body[6:14])
