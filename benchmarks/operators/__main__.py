"""python -m benchmarks.operators FOLDER [OPERATOR]...

Exports and results stay in FOLDER, so a run goes on where the last one stopped. FOLDER/results/ENGINE.txt lists what is
not right. The exit status is 1 if any chosen operator is wrong, or fails without being named.
"""

import argparse
import json
import pickle
import random
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from accelc.runtime.errors import AccelcError
from accelc.runtime.files import atomic_write
from accelc.support.files import short_hash
from accelc.workers.worker import Worker

from .records import STATUSES, Exported, Outcome
from .stages import call_stage

ENGINES = ("ort", "openvino", "tvm")


class Run(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options, self.folder, self.workers = options, options.folder.resolve(), {}

    def call(self, worker, function, *arguments):
        """A worker lives until a crash or a hang ends it."""
        if worker not in self.workers:
            self.workers[worker] = self.enter_context(Worker(timeout=self.options.timeout))
        try:
            return self.workers[worker].call(call_stage, function, *arguments)
        except AccelcError:
            self.workers.pop(worker).close()
            raise

    def names(self):
        path = self.folder / "operators.json"
        if not path.exists():
            write(path, json.dumps(self.call("export", "exporting:names")).encode())
        return json.loads(path.read_bytes())

    def exported(self, name):
        path = self.folder / "exports" / f"{name}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def export(self, name):
        options = self.options
        try:
            made = self.call("export", "exporting:export", name, options.samples, options.seed, self.folder / "graphs")
        except AccelcError as error:
            made = Exported(errors=[Outcome("failed", f"export: {error.message}")])
        write(self.folder / "exports" / f"{name}.pickle", pickle.dumps(made))
        return made

    def outcome(self, engine, name, exported):
        """None unless the engine has run this very export."""
        path = self.folder / "results" / engine / f"{name}.json"
        kept = json.loads(path.read_bytes()) if path.exists() else {}
        return Outcome(**kept["outcome"]) if kept.get("export") == edition(exported) else None

    def run(self, engine, name, exported):
        try:
            outcome = self.call(engine, "running:run", engine, exported)
        except AccelcError as error:
            outcome = Outcome("failed", error.message)
        record = {"export": edition(exported), "outcome": asdict(outcome)}
        write(self.folder / "results" / engine / f"{name}.json", json.dumps(record).encode())
        return outcome

    def report(self, names):
        exports = {name: exported for name in names if (exported := self.exported(name))}
        apart = Counter(exported.apart for exported in exports.values() if exported.apart)
        counted = [name for name, exported in exports.items() if not exported.apart]
        print(f"{len(exports)} of {len(names)} operators tried, {len(counted)} counted. Apart: {dict(apart)}")
        right = set()
        for engine in ENGINES:
            outcomes = {name: found for name in exports if (found := self.outcome(engine, name, exports[name]))}
            lines = [line(name, outcome) for name, outcome in outcomes.items() if outcome.status != "right"]
            write(self.folder / "results" / f"{engine}.txt", "".join(f"{each}\n" for each in sorted(lines)).encode())
            statuses = {name: outcomes[name].status for name in counted if name in outcomes}
            right.update(name for name, status in statuses.items() if status == "right")
            counts = Counter(statuses.values())
            print(f"{engine}: {', '.join(f'{counts[status]} {status}' for status in STATUSES)}, of {len(statuses)}")
        print(f"Right on some engine: {len(right)} of {len(counted)}")


def write(path, content):
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def edition(exported):
    samples = [[each.sample for each in case.expected.values()] for case in exported.cases]
    return short_hash(repr(([case.graph.file.sha256 for case in exported.cases], samples, exported.errors)))


def line(name, outcome):
    return f"{outcome.status} {name}: {' '.join(outcome.detail.split())}".removesuffix(": ")


def parse():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("operators", nargs="*", default=["*"], help="names in op_db, or patterns such as 'linalg.*'")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="all by default")
    parser.add_argument("--slice", type=int, help="only so many of the operators, drawn by the seed")
    parser.add_argument("--samples", type=int, default=6, help="the most ordinary samples of an operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one operator's export or run")
    parser.add_argument("--again", choices=("export", "run"), help="do that anew, as after a change to the code")
    parser.add_argument("--not-right", action="store_true", help="leave out what was right the last time")
    parser.add_argument("--no-export", action="store_true", help="leave out what has not been exported yet")
    return parser.parse_intermixed_args()


def main():
    options = parse()
    engines, statuses = options.engine or ENGINES, set()
    with Run(options) as run:
        names = run.names()
        chosen = [name for name in names if any(fnmatchcase(name, pattern) for pattern in options.operators)]
        if not chosen:
            sys.exit(f"No operator matches. {run.folder / 'operators.json'} lists them.")
        for name in random.Random(options.seed).sample(chosen, options.slice) if options.slice else chosen:
            exported = run.exported(name)
            if exported is None and options.no_export:
                continue
            if (
                options.not_right
                and exported
                and all(run.outcome(e, name, exported) == Outcome("right") for e in engines)
            ):
                continue
            if exported is None or options.again == "export":
                exported = run.export(name)
            for engine in engines if exported.cases or exported.errors else ():
                outcome = None if options.again else run.outcome(engine, name, exported)
                if outcome is None:
                    outcome = run.run(engine, name, exported)
                    print(f"{engine}: {line(name, outcome)}", flush=True)
                statuses.add(outcome.status)
        run.report(names)
    sys.exit(bool(statuses & {"failed", "wrong"}))


if __name__ == "__main__":
    main()
