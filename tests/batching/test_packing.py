"""Properties of packs of random chats that repeat media, openings and whole rows."""

import numpy as np
import pytest
import torch
from chats import chat, write_rows
from data_sets import attached
from runs import fit

from vl_lightning.batching.loader import BatchMaker
from vl_lightning.batching.packing import Packer
from vl_lightning.batching.sampler import PackRows, Splitter
from vl_lightning.pack import StepTotals


def packed(data, numbers, share=True):
    rows = PackRows(numbers)
    rows.step = StepTotals()
    return BatchMaker(data.dataset("train"), Packer(data.frontend, share))[rows].pack


def random_chat(random, folder):
    def pick(*texts):
        return texts[random.integers(len(texts))]

    turns = []
    for _ in range(pick(1, 1, 2)):
        opening = pick("", "", "Read this long instruction with care, and then answer. ")
        turns += [opening + pick("", "<image>", "<image>", "<video>", "<image><image>") + pick("A?", "B?"), pick(*"xy")]
    images = [str(folder / pick("a.png", "a.png", "b.png")) for _ in range("".join(turns).count("<image>"))]
    row = chat(*turns, images=images, videos=[str(folder / "clip.mp4")] * "".join(turns).count("<video>"))
    row["messages"][-1]["loss_weight"] = pick(1, 1, 0.5)
    return row


def assert_row_is_recoverable(pack, place, sample, frontend):
    layout = pack.visibility
    seen = layout.visible[layout.row_bounds[place] : layout.row_bounds[place + 1]]
    assert pack.input_ids[seen].tolist() == sample.input_ids.tolist()
    assert pack.positions[:, seen].tolist() == frontend.positions(sample).tolist()
    own = list(range(layout.own_bounds[place], layout.own_bounds[place + 1]))
    assert own and seen[layout.segments[place].shared :].tolist() == own
    labelled, mine = np.flatnonzero(sample.labels != -100), pack.label_rows == place
    assert pack.label_positions[mine].tolist() == seen[labelled - 1].tolist()
    assert pack.label_ids[mine].tolist() == sample.labels[labelled].tolist()
    weights = np.ones(len(labelled)) if sample.weights is None else sample.weights[labelled]
    assert pack.label_weights[mine].tolist() == weights.tolist()
    assert pack.rows[place].end == seen[sample.prompt_length - 1]
    if sample.media:
        sources = pack.media_sources[torch.isin(pack.media_positions, seen)]
        by_token = pack.pixels.view(-1, frontend.merge**2, frontend.patch_values)
        assert torch.equal(by_token[sources].flatten(0, 1), torch.cat([item.load() for item in sample.media]))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_packs_hold_every_row_within_the_splitters_estimate(family, models, mixed, tmp_path):
    random, folder = np.random.default_rng(0), tmp_path.joinpath(mixed[0]).parent
    data = attached(models(family), write_rows(tmp_path / "r.jsonl", [random_chat(random, folder) for _ in range(30)]))
    rows, saved = data.dataset("train"), 0
    for trial in range(15):
        share = bool(trial % 5)
        splitter = Splitter(rows.columns, int(random.integers(200, 1500)), 1, share)
        for estimate, numbers in splitter.split(random.integers(0, len(rows), 8), 2):
            pack = packed(data, numbers, share)
            assert len(pack.input_ids) <= estimate if share else len(pack.input_ids) == estimate
            assert sorted(row.number for row in pack.rows) == sorted(numbers)
            assert len({item.key for item in pack.media}) == len(pack.media)
            assert torch.isin(pack.label_positions, pack.read_positions).all()
            for place, row in enumerate(pack.rows):
                assert_row_is_recoverable(pack, place, rows.sample(row.number), data.frontend)
            saved += rows.columns["tokens"][numbers].sum() - estimate
    assert saved > 100


def test_questions_about_one_image_hold_it_once(models, mixed):
    data = attached(models(), mixed[0])
    pack, prefix = packed(data, [0, 2]), len("<" + "user\n" + "<" + "iiii" + ">" + "What ")
    assert [segment.shared for segment in pack.visibility.segments] == [0, prefix]
    assert len(pack.media_positions) == 4 and len(pack.pixels) == 16


def test_a_filler_has_no_rows_and_no_labels(models, mixed):
    pack = packed(attached(models(), mixed[0]), [])
    assert (pack.rows, len(pack.label_ids), len(pack.visibility.segments)) == ([], 0, 1)


def test_rows_with_a_long_opening_in_common_are_planned_into_one_pack(models, tmp_path):
    rules = [f"Rules of kind {kind}. " * 16 for kind in "ab"]
    path = write_rows(tmp_path / "rows.jsonl", [chat(f"{rules[number % 2]}{number}?", "Yes") for number in range(8)])

    def packs(**options):
        return list(fit(models(), path, tmp_path, data={"max_pack_tokens": 700} | options).data.train_loader)

    shared = packs()
    assert sorted(sorted(row.number for row in batch.pack.rows) for batch in shared) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert len(packs(share_prefixes=False)) == 4
