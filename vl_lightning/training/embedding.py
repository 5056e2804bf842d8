"""What a run shows and writes of queries and documents."""

from torch import Tensor

from vl_lightning.data.dataset import Dataset
from vl_lightning.data.row import Image, Video
from vl_lightning.data.sample import Sample
from vl_lightning.metrics.retrieval import Ranking, embedding_record
from vl_lightning.pack import Pack
from vl_lightning.training.prediction_file import Line


def embedding_lines(pack: Pack, vectors: Tensor, dataset: Dataset) -> list[Line]:
    """For `predict`."""
    lines = []
    for row, vector in zip(pack.rows, vectors.float().cpu().numpy(), strict=True):
        input_row = int(dataset.input_rows[row.number])
        row_id = input_row if row.exchange is None or row.exchange.id is None else row.exchange.id
        lines.append({"row": input_row, "id": row_id} | embedding_record(row.columns["is_query"], vector))
    return lines


def positive_media(query: Sample) -> list[Image | Video]:
    """The first picture of its first positive, if it is a query and that has one."""
    return _first_media(query.others[0]) if query.item and query.others else []


def top_media(ranking: Ranking | None, dataset: Dataset) -> list[Image | Video]:
    """Likewise of the document that it ranked first, if that is wrong."""
    if ranking is None or ranking.rank == 1:
        return []
    number, place = ranking.top_place
    return _first_media(dataset.sample(number).others[place])


def _first_media(document: Sample) -> list[Image | Video]:
    return document.row.media[:1] if document.row else []
