"""A workbook teaches what its cells show."""

from datetime import datetime, time

import openpyxl
import openpyxl.drawing.image
import pytest
from folders import write

from vl_lightning import UserError
from vl_lightning.data.containers.cell_text import shown

HEADER = ["question", "answer"]


def save(sheets, formats=(), merged=(), name="a.xlsx"):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, lines in sheets.items():
        sheet = workbook.create_sheet(title)
        for cells in lines:
            sheet.append(cells)
    for cell, number_format in dict(formats).items():
        sheet[cell].number_format = number_format
    for area in merged:
        sheet.merge_cells(area)
    workbook.save(name)
    return name


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (12.5, "0.00", "12.50"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (-0.001, "0.00", "0.00"),
        (0.15, "0%", "15%"),
        (0.1235, "0.0%", "12.4%"),
        (42, "0000", "0042"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (3, '0.0\\ "kg"', "3.0 kg"),
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "General", "4006381333931"),
        (True, "General", "TRUE"),
        ("007", "0.00", "007"),
        (datetime(2024, 3, 4), "dd/mm/yyyy", "04/03/2024"),
        (datetime(2024, 3, 4), "M/D/YY;@", "3/4/24"),
        (datetime(2024, 3, 4, 9, 5, 7), "yyyy\\-mm\\-dd h:mm:ss", "2024-03-04 9:05:07"),
        (datetime(2024, 3, 4, 9, 5), "dd.mm.yyyy hh.mm", "04.03.2024 09.05"),
        (12.5, "0.00_ ", "12.50"),
        (time(0, 2, 29, 999999), "mm:ss", "02:30"),
        (datetime(2024, 3, 4), "mm-dd-yy", None),
        (datetime(2024, 3, 4), "d-mmm-yy", None),
        (time(14, 0), "h:mm AM/PM", None),
        (-3, "0.00;(0.00)", None),
        (1.25, "# ?/?", None),
        (1234567, "0,,", None),
        ("x", '"ID-"@', None),
    ],
)
def test_a_cell_shows_its_format_or_nothing_is_guessed(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_sheet_gives_the_rows_of_its_csv(rows, tmp_path):
    values = [12.5, 0.15, 42, datetime(2024, 3, 4), "two_x000D_\nlines"]
    formats = {"B4": "0.00", "B5": "0%", "B6": "0000", "B7": "dd/mm/yyyy"}
    lines = [["My export"], [], ["Question", "Answer", "Remark"], *(["Q", value] for value in values)]
    write(tmp_path, {"a.csv": 'question,answer\nQ,12.50\nQ,15%\nQ,0042\nQ,04/03/2024\nQ,"two\nlines"'})
    assert rows(save({"data": lines}, formats, ["A1:C1"])) == rows("a.csv")
    assert rows.answers("a.xlsx") == ["12.50", "15%", "0042", "04/03/2024", "two\nlines"]


def test_a_cell_that_cannot_be_learned_is_named_unless_nothing_reads_it(rows, tmp_path):
    lines = [[*HEADER, "seen"], ["Q", "A", "#REF!"], ["Q", "#N/A"], ["Q", "=1+1"], ["Q", 1.25], ["Q", None, "x"]]
    name = save({"data": lines}, {"B5": "# ?/?"}, ["A6:B6"])
    kinds = ["error in a cell", "formula not computed", "formatted cell", "merged cells"]
    assert rows.answers(name) == rows.answers(name, ignore=["seen"]) == ["A", *kinds]
    assert all(cell in problem.detail for cell, problem in zip(["B3", "B4", "B5", "A6:B6"], rows.problems, strict=True))
    assert rows(name, prompt="{question} {seen}")[0] == ("a.xlsx:2", "error in a cell")
    write(tmp_path, {"a.csv": "question,answer\nQ,#DIV/0!\nQ,#1"})
    assert rows.answers("a.csv") == ["#1", "error in a cell"]


def test_a_cell_that_spans_rows_is_in_each(rows, tmp_path):
    write(tmp_path, {"a.png": None})
    lines = [["image", *HEADER], ["a.png", "Q", "A"], [None, "R", "B"], [], [None, "S", "C"]]
    assert rows(save({"data": lines}, merged=["A2:A4"])) == [(1, "Q", "A"), (1, "R", "B"), (0, "S", "C")]
    with pytest.raises(UserError, match="in the header, the cells B1:C1 are merged"):
        rows(save({"data": [[*HEADER, None], ["Q", "A", "B"]]}, merged=["B1:C1"], name="b.xlsx"))


def test_no_sheet_vanishes(rows):
    one, two = [HEADER, ["Q", "A"]], [HEADER, ["R", "B"]]
    assert rows.answers(save({"About": [["Read me"], ["Made in May"]], "Empty": [], "Rows": one})) == ["A"]
    assert "'About' holds no table" in rows.notes
    with pytest.raises(UserError, match="sheets 'May', 'June'.*`records: 'May'`"):
        rows(save({"May": one, "June": two}, name="b.xlsx"))
    assert rows.answers("b.xlsx", records="June") == ["B"]
    save({"Test": two, "Train": one}, name="c.xlsx")
    assert (rows.answers("c.xlsx"), rows.answers("c.xlsx", use="test")) == (["A"], ["B"])


def test_pictures_on_a_sheet_are_not_passed_over(rows, tmp_path):
    write(tmp_path, {"a.png": None})
    workbook = openpyxl.load_workbook(save({"data": [HEADER, ["What is this?", "A"]]}))
    workbook.active.add_image(openpyxl.drawing.image.Image("a.png"), "C2")
    workbook.save("b.xlsx")
    with pytest.raises(UserError, match="pictures on the sheet 'data'"):
        rows("b.xlsx")
