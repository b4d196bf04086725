"""Excel and OpenDocument workbooks. A sheet is read as the text that it would be saved as."""

import csv
import io
import zipfile
from pathlib import Path

from python_calamine import CalamineWorkbook

from rollcast.core.errors import RollcastError
from rollcast.data.logs.columns import listing, matches
from rollcast.data.logs.limits import check_archive, check_rows
from rollcast.data.logs.lines import Lines
from rollcast.data.logs.spec import LogSpec
from rollcast.data.logs.table import Source, Table
from rollcast.data.logs.text import read_lines

_HEAD_ROWS = 50


def open_workbook(path: Path, spec: LogSpec, name: str) -> Source:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, name)
            if archive.testzip():  # calamine would unpack past a size that is understated
                raise RollcastError(f"{name} is damaged")

    def read() -> list[Table]:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheet = book.get_sheet_by_name(_choose_sheet(book, spec, name))
        check_rows(sheet.height - 1, name)
        text = io.StringIO()
        rows = sheet.iter_rows() if sheet.height else ()
        csv.writer(text).writerows(map(_written, row) for row in rows)
        return read_lines(Lines(text.getvalue().encode(), name), spec, ",")

    return Source(0, read)


def _written(cell: object) -> object:
    """A number such as 1.234 gets a fourth decimal, so that it is never taken for thousands."""
    if not isinstance(cell, float):
        return cell
    text = repr(cell).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." else text


def _choose_sheet(book: CalamineWorkbook, spec: LogSpec, name: str) -> str:
    """The one asked for, or the only one that has the columns."""
    titles = book.sheet_names
    if spec.sheet is not None:
        titles = [titles[i] for i in matches(spec.sheet, titles)]
    elif len(titles) > 1:
        wanted = [spec.tag] if spec.tag else [signal for _, signal in spec.signals]
        found = {}
        for title in titles:
            top = book.get_sheet_by_name(title).to_python(nrows=_HEAD_ROWS)
            labels = [[cell for cell in row if isinstance(cell, str)] for row in top]
            in_rows = (sum(bool(matches(one, row)) for one in wanted) for row in labels)
            found[title] = max(in_rows, default=-1)
        titles = [title for title in titles if found[title] == max(found.values())]
    if len(titles) != 1:
        fault = f"has no sheet '{spec.sheet}'" if not titles else "has several sheets that may do"
        raise RollcastError(f"{name} {fault}; choose from {listing(book.sheet_names)} with --sheet")
    return titles[0]
