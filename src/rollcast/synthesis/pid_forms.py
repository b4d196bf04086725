"""One PID loop's gains, as other controllers' blocks take them."""

from rollcast.controllers.loop import Loop
from rollcast.controllers.pid import FILTER

Settings = dict[str, float]


def forms_of(
    loop: Loop, step_time: float, seconds: float | None, action_range: float
) -> dict[str, Settings]:
    """Return each form's settings, under its own names for them.

    `seconds` is the length of the logs' unit of time. The vendors' blocks have units of their own,
    so they are left out if it is unknown. Their gains are positive, with the sign set apart.
    """
    kp, ti, td = loop.kp, loop.ti, loop.td
    kd = kp * td if td else 0.0  # and not −0
    forms = {"parallel": {"Kp": kp, "Ki": kp / ti, "Kd": kd, "Tf": td / FILTER, "Ts": step_time}}
    if ti >= 4 * td:  # otherwise its zeros are complex, and no series form has them
        share = (1 + (1 - 4 * td / ti) ** 0.5) / 2
        forms["series"] = {"Kc": kp * share, "Ti": ti * share, "Td": td / share}
    if seconds is None:
        return forms
    gain = abs(kp) * 100 / action_range  # their outputs are in per cent
    minutes = seconds / 60
    return forms | {
        "Siemens PID_Compact": {
            "Gain": gain,
            "Ti": ti * seconds,
            "Td": td * seconds,
            "TdFiltRatio": 1 / FILTER,
            "PWeighting": 1.0,
            "DWeighting": 0.0,
            "Cycle": step_time * seconds,
        },
        "Rockwell PIDE, dependent": {"PGain": gain, "IGain": ti * minutes, "DGain": td * minutes},
        "Rockwell PIDE, independent": {
            "PGain": gain,
            "IGain": gain / (ti * minutes),
            "DGain": gain * td * minutes,
        },
    }
