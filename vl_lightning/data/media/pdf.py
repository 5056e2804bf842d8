"""A PDF's pages: their sizes without rendering, and their pixels at any size."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import pypdfium2
from pypdfium2 import raw

from vl_lightning.data.media.access import name_of, open_source, truncated
from vl_lightning.data.media.pages import PageInfo, check_page_count
from vl_lightning.errors import RowError

_PIXELS_A_POINT = 2  # 144 dpi
_MOST_PIXELS = 16 << 20  # of a poster, or of a scan that was stored with a point for each pixel
_TAIL_BYTES = 1 << 16
_WHITE = (255, 255, 255, 255)
_pdfium = threading.Lock()  # the library is not thread-safe


def list_pages(source: str | bytes) -> list[PageInfo]:
    with _opened(source) as document:
        check_page_count(len(document), source)
        return [PageInfo(place, _in_pixels(*document.get_page_size(place))) for place in range(len(document))]


def render(source: str | bytes, place: int, size: tuple[int, int]) -> np.ndarray:
    """(height, width, 3) uint8: upright and on white, with its annotations and filled-in form fields."""
    with _opened(source) as document:
        document.init_forms()
        bitmap = pypdfium2.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
        with closing(document[place]) as page, closing(bitmap):
            bitmap.fill_rect(_WHITE, 0, 0, *size)
            # The library's own `render` takes one scale for both sides, and the model's size needs two.
            arguments = (bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT)
            raw.FPDF_RenderPageBitmap(*arguments)
            if document.formenv:
                raw.FPDF_SetFormFieldHighlightAlpha(document.formenv, 0)
                raw.FPDF_FFLDraw(document.formenv, *arguments)
            return bitmap.to_numpy()[..., 2::-1].copy()


def _in_pixels(width: float, height: float) -> tuple[int, int]:
    scale = min(_PIXELS_A_POINT, math.sqrt(_MOST_PIXELS / max(width * height, 1)))
    return max(1, round(width * scale)), max(1, round(height * scale))


@contextmanager
def _opened(source: str | bytes) -> Iterator[pypdfium2.PdfDocument]:
    file, size = open_source(source)
    with file, _pdfium:
        file.seek(max(size - _TAIL_BYTES, 0))
        if not re.search(rb"%%EOF(?!.*endobj)", file.read(), re.DOTALL):  # PDFium shows lost pages as blank ones
            raise truncated(source)
        try:
            with closing(pypdfium2.PdfDocument(file)) as document:
                if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                    remedy = "Print it to a plain PDF from Acrobat; other readers show only a notice in its place."
                    raise RowError("XFA form", name_of(source), remedy)
                yield document
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                remedy = "Save it without its password, as with `qpdf --decrypt --password=...`."
                raise RowError("locked PDF", f"{name_of(source)} needs a password", remedy) from None
            raise RowError("unreadable PDF", f"{name_of(source)} ({error})", "Replace the damaged file.") from None
