"""The PDFs that the walk-through names. Each shop has a colour, so that a small model can learn to read them."""

from chats import write_rows
from media_files import pdf_bytes

ANSWERS = [{"shop": "Aldi", "total": 12.5}, {"shop": "Lidl", "total": 3}]


def write_invoices(folder, count=10):
    """invoices/ has the answers. new/101.pdf is like the second shop's, and new/102.pdf like the first's."""
    for name in ("invoices", "new"):
        (folder / name).mkdir()
    rows = []
    for number in range(1, count + 1):
        (folder / f"invoices/{number:03}.pdf").write_bytes(_invoice(number))
        rows.append({"file_name": f"{number:03}.pdf", "answer": ANSWERS[number % 2]})
    write_rows(folder / "invoices/metadata.jsonl", rows)
    for number in (101, 102):
        (folder / f"new/{number}.pdf").write_bytes(_invoice(number))


def _invoice(number):
    colour = "0 0 1" if number % 2 else "1 0 0"
    page = (f"{colour} rg 0 0 100 50 re f 0 g {number % 90} 2 3 3 re f", "")
    return pdf_bytes(page, page)
