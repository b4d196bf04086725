"""One PID loop's gains, as users read them and as a run saves them."""

from pydantic import BaseModel


class GainRow(BaseModel):
    """One row of a scheduled loop's table. Its gains are in the units of the `Loop`'s.

    Attributes:
        at: The value, in the logs' units, of what the loop is scheduled on.
        kp: The proportional gain there.
        ti: The integral time there.
        td: The derivative time there.
    """

    at: float
    kp: float
    ti: float
    td: float


class Loop(BaseModel):
    """One PID loop in the standard form: action = Kp (e + ∫e dt / Ti − Td d(state)/dt).

    A scheduled loop takes its gains from its `table`. Its `kp`, `ti`, `td` and `forms` are then
    only those of the table's middle row, and they too act behind the characteriser.

    Attributes:
        action: The name of the action that the loop sets.
        state: The name of the state that it holds. The error e is the target less this state.
        kp: The proportional gain, in the action's unit for each of the state's.
        ti: The integral time, in the logs' unit of time.
        td: The derivative time, in the logs' unit of time. It is filtered over Td / 5.
        forms: The same loop as other blocks take its settings, by the name of each form.
        characteriser: Pairs of a reading and what it becomes, both in the state's unit. The reading
            and the target go through it before the PID sees them. It is straight between the pairs
            and goes on straight beyond them. If there are none, both are used as they are.
        scheduled_on: The name of the state or the measured disturbance that picks the gains from
            the table, or None if one set of gains serves.
        table: The gains at rising values of that. Each gain is interpolated in a straight line,
            and the first or last row holds beyond them.
    """

    action: str
    state: str
    kp: float
    ti: float
    td: float
    forms: dict[str, dict[str, float]] = {}
    characteriser: list[tuple[float, float]] = []
    scheduled_on: str | None = None
    table: list[GainRow] = []

    @property
    def middle(self) -> GainRow | None:
        """The row of the table that `kp`, `ti`, `td` and `forms` are for."""
        return self.table[len(self.table) // 2] if self.table else None

    def __str__(self) -> str:
        gains = f"{self.action} on {self.state}: Kp {self.kp:g}, Ti {self.ti:g}, Td {self.td:g}"
        if self.middle is None:
            return gains
        return f"{gains} where {self.scheduled_on} is {self.middle.at:.12g}"
