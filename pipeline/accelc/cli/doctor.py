"""`accelc doctor`."""

from accelc.cli.output import OutputFlags
from accelc.support import progress


def doctor(output: OutputFlags) -> None:
    """Test each device, and say how to mend those that do not work.

    Examples:
        accelc doctor
        accelc doctor --verbose  # also why each absent target cannot run
    """
    with output.working():
        from accelc.reports.doctor import checkup_json, doctor_report
        from accelc.targets.doctor import examine

        progress.step("Computing on each device")
        checkup = examine()
    output.result(checkup_json(checkup), doctor_report(checkup, output.verbose))
