"""What a script defines arrives whole in a process that does not have the script."""

import subprocess
import sys

SCRIPT = """
import dataclasses, functools, sys, threading, xml
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from tailrace.shipping import pickle_plan

if TYPE_CHECKING:
    import xml.dom
    from decimal import Decimal

unsendable = threading.Lock()
type Tree = list[Tree] | int
type Prices = list[Decimal]

def price(amount: Decimal | None, count: int) -> Prices:
    return [amount] * count

def parse(node: xml.dom.Node):
    return node

class Rule:
    limit: Decimal
    def check(self, amount: Decimal) -> Undefined:
        return amount > 1

@dataclasses.dataclass(slots=True)
class Order:
    amount: Decimal
    count: int = 1

class Pair(NamedTuple):
    amount: Decimal

class Event(TypedDict):
    count: int

@functools.lru_cache(maxsize=7)
def factorial(n: Decimal):
    return n * factorial(n - 1) if n else 1

sys.stdout.buffer.write(pickle_plan((price, parse, Rule, Order, Pair, Event, Tree, factorial)))

from decimal import Decimal
assert price.__annotations__["amount"] == Decimal | None, "shipping changed the script's own"
"""

SLOT = """
import dataclasses, pickle, sys
import msgspec

price, parse, Rule, Order, Pair, Event, Tree, factorial = pickle.load(sys.stdin.buffer)
assert price(2, 2) == [2, 2] and price.__annotations__["count"] is int
assert parse(1) == 1
assert Rule().check(2) and list(Rule.__annotations__) == ["limit"]
assert dataclasses.asdict(Order(5)) == {"amount": 5, "count": 1}
assert Pair(3).amount == 3
assert msgspec.convert({"count": "1"}, Event, strict=False) == {"count": 1}
assert Tree.__value__ == list[Tree] | int
assert factorial(4) == 24 and factorial.cache_info()[2:] == (7, 5)
"""


def test_lazy_annotations_aliases_and_cached_functions_travel():
    pickled = subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, check=True)
    subprocess.run([sys.executable, "-c", SLOT], input=pickled.stdout, check=True)
