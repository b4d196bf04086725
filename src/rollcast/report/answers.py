"""What an engineer asks of a controller, answered in plain sentences for the page and the terminal.

The sentences hold users' column names as they are, so whatever shows them must escape them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rollcast.runs.manifest import Manifest
from rollcast.simulation.results import Cycle, Outlook, Tests


class Answer(NamedTuple):
    question: str
    text: str
    is_warning: bool = False


def answers_of(manifest: Manifest) -> list[Answer]:
    """Return the answers for a run of `train`, or none if it is not over."""
    outlook, controller, time_unit = manifest.outlook, manifest.controller, manifest.time_unit
    if outlook is None:
        return []
    tests, robustness = outlook.tests, manifest.options.get("robustness", 1.0)
    assert isinstance(robustness, int | float)
    is_clear = tests is not None and _passed(tests) and not (tests.cycles or _risks(outlook))
    verdict = " ".join(_verdict(outlook, time_unit, robustness))
    answers = [
        Answer("Can I switch it on?", verdict, is_warning=not is_clear or robustness < 1),
        Answer("Over what range?", _range(outlook)),
        Answer("How much better is it than a PID?", _beside_a_pid(outlook, controller)),
        Answer("How much will the valve move?", _movement(tests, outlook.pid)),
    ]
    if tests is not None:
        answers.append(Answer("What are its margins?", margins_in_words(tests, time_unit)))
    return answers


def margins_in_words(tests: Tests, time_unit: str) -> str:
    """Return a sentence with each margin that was measured."""
    up, down, delay = tests.gain_margin, tests.gain_margin_down, tests.delay_margin
    gain = "beyond the test upwards" if up is None else f"up to {up:.3g} times"
    if down is not None:
        gain += f" and down to {down:.2g} times"
    parts = [
        f"Gain margin {gain}",
        "delay margin " + ("beyond the test" if delay is None else _time(delay, time_unit)),
    ]
    if tests.phase_margin is not None:
        parts.append(f"phase margin {tests.phase_margin:.0f} degrees")
    if tests.peak_sensitivity is not None:
        parts.append(f"peak sensitivity {tests.peak_sensitivity:.3g}")
    return f"{'; '.join(parts)}."


def _passed(tests: Tests) -> bool:
    return tests.stable and not tests.failed


def _verdict(outlook: Outlook, time_unit: str, robustness: float) -> Iterable[str]:
    tests, risks = outlook.tests, _risks(outlook)
    if tests is None:
        yield (
            "This run cannot say, as it has no tests of stability. They need a task with a target "
            "or a band, and a controller that does not sample its plans."
        )
    elif not robustness:
        yield "This run cannot say, as a robustness of 0 asked for no tests of stability."
    elif not _passed(tests):
        yield "No. It failed the tests of stability."
        yield from (f"It {failure}." for failure in tests.failed)
    else:
        if tests.cycles:
            yield "Only if you can live with a steady oscillation."
        elif risks or robustness < 1:
            yield "Only with care."
        else:
            yield "Yes, as far as the model can tell."
        where = f" in each of {tests.models} models that the logs allow" if tests.models > 1 else ""
        yield f"It passed the tests of stability{where}."
        if robustness < 1:
            yield f"They were easier than usual, at a robustness of {robustness:g}."
    if tests is not None:
        yield from (_cycle(cycle, time_unit) for cycle in tests.cycles)
    yield from risks
    if outlook.warnings:
        yield f"Read the warning{'s' * (len(outlook.warnings) > 1)} first."


def _risks(outlook: Outlook, least_chance: float = 0.01) -> list[str]:
    return [
        f"In the model, {crossing.chance:.0%} of its episodes end with {crossing.limit}."
        for crossing in outlook.crossings
        if crossing.chance >= least_chance
    ]


def _cycle(cycle: Cycle, time_unit: str) -> str:
    swings = _listed(f"{name} swinging by {swing:.3g}" for name, swing in cycle.swing.items())
    period = _time(cycle.period, time_unit)
    return f"The valve {cycle.action} sticks, which keeps {swings}, with a period of {period}."


def _range(outlook: Outlook) -> str:
    if outlook.tests is not None and outlook.tests.ranges:
        return f"It was tested with {_spans(outlook.tests.ranges)}, and nowhere else."
    outside = f"In the model, {outlook.outside_share:.1%} of its steps are unlike any in the logs."
    if not outlook.by_set_point:
        return f"Only where the logs went. {outside}"
    lowest, highest = outlook.by_set_point[0].set_point, outlook.by_set_point[-1].set_point
    ranges = {name: (lowest[name], highest[name]) for name in lowest}
    return f"It was made for {_spans(ranges)}. {outside}"


def _spans(ranges: dict[str, tuple[float, float]]) -> str:
    def span(name: str, low: float, high: float) -> str:
        if low == high:
            return f"{name} at {low:g}"
        # Enough digits to tell the ends of a narrow range apart.
        digits = 3 + len(str(int(max(abs(low), abs(high)) / (high - low))))
        low, high = (float(f"{end:.{digits}g}") for end in (low, high))
        return f"{name} from {low:.12g} to {high:.12g}"

    return _listed(span(name, *ends) for name, ends in ranges.items())


def _beside_a_pid(outlook: Outlook, controller: str | None) -> str:
    tests, pid = outlook.tests, outlook.pid
    is_scheduled = any(loop.table for loop in outlook.loops)
    if controller == "pid":
        return "It is a PID" + (", with a schedule of gains." if is_scheduled else ".")
    if tests is None:
        return "No PID was compared with it."
    if pid is None:
        return "No PID is set beside it: none could be designed, or tuned to pass the tests."
    sentences = ["A PID is as good as this policy."] if outlook.pid_is_as_good else []
    for name, own in tests.set_point_error.items():
        sentences.append(
            f"Its error in {name} is {_against(own, pid.set_point_error[name])} after a set-point "
            f"step or a start, and {_against(tests.load_error[name], pid.load_error[name])} after "
            "a load step."
        )
    if is_scheduled:
        sentences.append("That PID has a schedule of gains.")
    return " ".join(sentences)


def _against(own: float, pids: float, alike: float = 0.02) -> str:
    """A state that stays in its band has no error, so either may be 0."""
    if abs(own - pids) <= alike * pids:
        return "the same as the PID's"
    if own < pids:
        return f"{1 - own / pids:.0%} less than the PID's"
    if own < 2 * pids:
        return f"{own / pids - 1:.0%} more than the PID's"
    return (
        f"{own / pids:.1f} times as large as the PID's"
        if pids
        else f"{own:.3g} where the PID has none"
    )


def _movement(tests: Tests | None, pid: Tests | None) -> str:
    if tests is None:
        return "That was not measured. The report plots the actions in the model."
    sentences = []
    for name, move in tests.moves.items():
        beside = f" (the PID: {pid.moves[name]:.2%})" if pid else ""
        sentences.append(
            f"Once settled, {name} moves by {move:.2%} of its range in a step{beside}."
        )
        if name in tests.travel:
            beside = f" (the PID: {pid.travel[name]:.0%})" if pid and name in pid.travel else ""
            sentences.append(
                f"In the step tests it travels {tests.travel[name]:.0%} of its range{beside}."
            )
    return " ".join(sentences)


def _time(value: float, unit: str) -> str:
    """A unit may have no name, and be described as "the unit of 'time'"."""
    number = f"{float(f'{value:.3g}'):.12g}"
    return f"{number} in {unit}" if unit.startswith("the ") else f"{number} {unit}"


def _listed(items: Iterable[str]) -> str:
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last
