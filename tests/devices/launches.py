"""Counting the kernels that a program compiled for a GPU will launch, from the text of its optimised HLO."""

import re
from typing import NamedTuple

_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (?P<shape>.*?) (?P<kind>[a-z][\w-]*)\(.*")


class Count(NamedTuple):
    launches: int  # kernels and copies
    waits: int  # flags that the host reads
    in_a_pass: int  # launches in a turn of the loop that grows a tree, if there is one


def count(text, passes):
    """An open loop that carries histograms takes `passes` turns, and any other open loop takes one."""
    bodies, entry, in_a_pass = {}, None, 0
    for block in re.finditer(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text):
        bodies[block[2]] = [found for line in block[3].splitlines() if (found := _INSTRUCTION.match(line))]
        entry = block[2] if block[1] else entry

    def walk(name):
        nonlocal in_a_pass
        launches = waits = 0
        for instruction in bodies[name]:
            kind, called = instruction["kind"], dict(re.findall(r"(\w+)=%([\w.-]+)", instruction[0]))
            assert kind != "conditional"
            if kind == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction[0])
                grows = not known and re.search(r"s32\[\d+,\d+,\d+,256\]", instruction["shape"])
                turns, (each, inner_waits) = int(known[1]) if known else passes if grows else 1, walk(called["body"])
                n_asked = 0 if known else turns + 1
                launches += turns * each + n_asked * walk(called["condition"])[0]
                waits += turns * inner_waits + n_asked
                in_a_pass = each if grows else in_a_pass
            elif kind == "call":
                launches, waits = map(sum, zip((launches, waits), walk(called["to_apply"]), strict=True))
            elif kind not in _BOOKKEEPING and not kind.endswith("-done"):
                launches += 1
        return launches, waits

    return Count(*walk(entry), in_a_pass)
