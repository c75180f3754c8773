"""One sheet of an Excel workbook as the text of a CSV file, through python-calamine."""

import csv
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..general_util import UserError
from ..trainer.config import DataSettings

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES, MAX_CELLS = 2**30, 50_000_000
_CONTENT = re.compile(rb"</(?:\w+:)?(?:v|is|f)>")
# A formula whose result is an empty text has t="str".
_UNCOMPUTED = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*>\s*<f[^>]*(?:/>|>[^<]*</f>)\s*(?:<v ?/>|<v></v>|</c>)'
)


def as_csv(path: Path, options: DataSettings) -> str:
    """With the cells' values, whatever format they are shown in."""
    try:
        import python_calamine as calamine
    except ModuleNotFoundError as error:
        raise UserError(
            "reading a workbook needs python-calamine.\nRun: pip install python-calamine"
        ) from error
    damage = (OSError, KeyError, zlib.error, zipfile.BadZipFile, ElementTree.ParseError)
    try:
        with zipfile.ZipFile(path) as archive:
            name = _checked_sheet(path, archive, options)
        with calamine.load_workbook(path) as workbook:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except (*damage, calamine.CalamineError) as error:
        raise UserError(
            f"cannot read {path}: {error}.\nCheck that it is a whole workbook, without a password."
        ) from error
    text, point = io.StringIO(), "," if options.decimal == "comma" else "."
    csv.writer(text).writerows([_as_text(cell, point) for cell in row] for row in rows)
    return text.getvalue()


def _as_text(cell: Any, point: str) -> str:
    """An error, such as #N/A, has its text as `value`."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0").replace(".", point)
    return str(cell).upper() if isinstance(cell, bool) else str(getattr(cell, "value", cell))


def _checked_sheet(path: Path, archive: zipfile.ZipFile, options: DataSettings) -> str:
    """Looks at the XML first: calamine has no limit on size, and hides formulas without values."""
    too_large = UserError(
        f"{path} has over {MAX_UNPACKED_BYTES // 2**20:,} MiB unpacked, or over {MAX_CELLS:,} "
        "cells.\nRemove stray cells far from the table, or save it as CSV."
    )
    if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise too_large
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    files = {link.get("Id"): re.sub("^(/?xl/)?", "xl/", link.attrib["Target"]) for link in links}
    filled, shown = {}, []
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        facts = {key.rpartition("}")[2]: value for key, value in sheet.items()}
        if _CONTENT.search(xml := archive.read(files[facts["id"]])):
            filled[facts["name"]] = xml
            shown += [facts["name"]] * (facts.get("state", "visible") == "visible")
    name = options.sheet
    chosen = [one for one in filled if one.casefold() == name.casefold()] if name else shown
    if not chosen and len(filled) == 1 and path != Path(options.path or options.labels or path):
        chosen = shown  # data.sheet was for the training file, and this one leaves no choice.
    if len(chosen) != 1:
        problem = f"no sheet {name!r}" if name else f"{len(shown)} visible sheets"
        raise UserError(f"{path} has {problem} with data.\nName one in data.sheet: {[*filled]}.")
    if formula := _UNCOMPUTED.search(xml := filled[chosen[0]]):
        raise UserError(
            f"in {path}, the cell {formula[1].decode()} has a formula but not its value.\n"
            "Open the workbook in Excel or LibreOffice and save it, which computes the values."
        )
    letters = {b"A", *re.findall(rb'<c r="([A-Z]{2,3})\d+"[^>/]*>', xml)}
    width = max(sum((c - 64) * 26**n for n, c in enumerate(word[::-1])) for word in letters)
    if width * max(map(int, re.findall(rb'<row r="(\d+)"[^>/]*>', xml)), default=0) > MAX_CELLS:
        raise too_large
    return chosen[0]
