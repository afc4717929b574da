"""How each competitor did, in the form that manifests and result files keep."""

from dataclasses import replace

from accelc.measure.arena import Entrant, WrongResultError
from accelc.measure.statistics import percentile_ms, speedup
from accelc.measure.timing import Rounds
from accelc.runtime.errors import AccelcError, UnavailableError
from accelc.runtime.manifest import Outcome


def _timed(
    engine: str, provider: str, label: str, rounds: Rounds, framework: Rounds | None, default: Rounds | None
) -> Outcome:
    return Outcome(
        engine,
        provider,
        "ok",
        label,
        median_ms=percentile_ms(rounds, 50),
        p90_ms=percentile_ms(rounds, 90),
        p99_ms=percentile_ms(rounds, 99),
        over_framework=speedup(rounds, framework) if framework else None,
        over_default=speedup(rounds, default) if default else None,
    )


def finished(entrant: Entrant, label: str, rounds: Rounds, framework: Rounds | None, default: Rounds | None) -> Outcome:
    return replace(
        _timed(entrant.entry.plan.engine, entrant.entry.plan.provider, label, rounds, framework, default),
        error=entrant.error,
        load_ms=round(1000 * entrant.load_seconds, 3),
        first_call_ms=round(1000 * entrant.first_call_seconds, 3),
        cpu_nodes=entrant.cpu_nodes,
    )


def of_framework(name: str, result: Rounds | AccelcError, default: Rounds | None = None) -> Outcome:
    if isinstance(result, AccelcError):
        return stopped(name, "cpu", "source", result)
    return _timed(name, "cpu", "source", result, result, default)


def stopped(engine: str, provider: str, label: str, error: AccelcError) -> Outcome:
    reason = " ".join(str(error).splitlines())
    if isinstance(error, WrongResultError):
        return Outcome(engine, provider, "wrong", label, reason, error.error)
    return Outcome(engine, provider, "unavailable" if isinstance(error, UnavailableError) else "failed", label, reason)
