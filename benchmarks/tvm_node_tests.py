"""Runs ONNX's node tests on the tvm engine. It fails if a result is wrong, or a refusal names nothing."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from onnx_node_tests import REFUSED, RIGHT, WRONG, node_tests
from workshops import EVERYWHERE, workshop_on


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests whose names hold one of these")
    parser.add_argument("--provider", choices=EVERYWHERE, default="llvm")
    options = parser.parse_args()
    tests = [test for test in node_tests() if any(word in test.name for word in options.words or [""])]
    if not tests:
        parser.error("no test has such a name")
    by_form: dict[bool, Counter[str]] = defaultdict(Counter)
    by_operator: dict[str, set[str]] = defaultdict(set)
    for test in tests:
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = test.outcome(workshop_on(options.provider, Path(folder)))
        print(f"{outcome:8}{test.name}  {' '.join(detail.split())[:200]}", flush=True)
        by_form[test.has_weights][outcome] += 1
        if test.operator:
            by_operator[test.operator].add(outcome)
    for has_weights, counts in by_form.items():
        form = "With all inputs but the first as constants" if has_weights else "As ONNX gives them"
        print(f"{form}: {counts.total()} tests,", ", ".join(f"{counts[o]} {o}" for o in (RIGHT, REFUSED, WRONG)))
    never = sorted(operator for operator, outcomes in by_operator.items() if RIGHT not in outcomes)
    print(f"Of {len(by_operator)} operators, {len(never)} run in no test: {', '.join(never)}")
    return int(any(counts[WRONG] for counts in by_form.values()))


if __name__ == "__main__":
    sys.exit(main())
