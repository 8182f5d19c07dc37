"""One seeded case: its random choices, and the damage that it does to valid input.

Invariant: a case depends on its target's name and its seed alone.
"""

import random
from datetime import datetime, timedelta
from pathlib import Path

_EDGE_BYTES = bytes([0, 1, 2, 3, 4, 7, 8, 9, 0x7F, 0x80, 0xFB, 0xFC, 0xFD, 0xFE, 0xFF])
_LETTERS = "abcxyz019 _" * 3 + '""\',,;|\t\n\r\\/{}[]:\x00\x1f\x7fé߿€\u2028\uffff😀'
_LENGTHS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 13, 15, 16, 17, 33)


class Case(random.Random):
    def __init__(self, target, seed, folder):
        super().__init__(f"{target} {seed}")
        self.folder = Path(folder)
        self.hostile = seed % 4 != 0
        """Whether it is to damage its input. If not, that must be read exactly."""

    def chance(self, probability):
        return self.random() < probability

    def some(self, make, most, least=0):
        return [make() for _ in range(self.randint(least, most))]

    def text(self, without=""):
        letters = [letter for letter in _LETTERS if letter not in without]
        return "".join(self.choices(letters, k=self.choice(_LENGTHS)))

    def integer(self, bits, signed=True):
        """Of any magnitude, and often at an end of the range."""
        low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
        if self.chance(0.2):
            return self.choice([low, high, 0])
        return self.randint(low, high) >> self.randrange(bits)

    def real(self):
        return self.choice([0.0, 1.0, -2.5, self.uniform(-1, 1) * 10.0 ** self.randint(-30, 30)])

    def moment(self):
        return datetime(1970, 1, 1) + timedelta(microseconds=self.integer(56))

    def damage(self, data, words=()):
        """`words` are those that mean something to the parser."""
        if not self.hostile:
            return data
        data = bytearray(data)
        for _ in range(self.choice([1, 1, 1, 2, 3, 6])):
            at, length = self.randint(0, len(data)), self.choice([1, 1, 2, 4, 8, 30])
            other = self.randint(0, len(data))
            match self.randrange(12 if words else 8):
                case 0 | 1:
                    data[at : at + 1] = [self.choice(_EDGE_BYTES)]
                case 2 if at < len(data):
                    data[at] ^= 1 << self.randrange(8)
                case 3 if at < len(data):
                    data[at] = (data[at] + self.choice([-1, 1])) % 256
                case 4:
                    data[at : at + length] = self.choice([b"\xff" * length, self.randbytes(length)])
                case 5:
                    del data[at : at + length]
                case 6:
                    data[at:at] = data[other : other + length]
                case 7:
                    del data[at:]
                case _ if words:
                    data[at : at + self.randrange(2)] = self.choice(words)
        return bytes(data)

    def damage_one(self, parts, words=()):
        """Damage one of several messages, or lose, repeat or move it."""
        parts = list(parts)
        if not parts or not self.hostile:
            return parts
        index = self.randrange(len(parts))
        if self.chance(0.9):
            parts[index] = self.damage(parts[index], words)
        else:
            parts[index : index + self.randrange(2)] = self.sample(parts, self.randrange(2))
        return parts
