"""Properties of the step plan and its packs, over seeded random data."""

import math
from collections import Counter

import numpy as np
import pytest

from vl_lightning import GroupBatchSampler
from vl_lightning.batching.sampler import Splitter, evaluation_steps
from vl_lightning.data.index import COLUMNS
from vl_lightning.errors import UserError


def cases(count=60):
    """A generator, a table of rows that share media, and settings."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        rows = np.zeros(random.integers(1, 120), COLUMNS)
        rows["prefix_key"] = rows["media_key"] = random.integers(0, random.integers(1, 30), len(rows))
        rows["prefix_tokens"] = rows["prefix_key"] * 7 % 60
        rows["tokens"] = rows["prefix_tokens"] + random.integers(2, random.choice([10, 100, 400]), len(rows))
        rows["labels"] = random.integers(1, rows["tokens"])
        yield (
            random,
            rows,
            {
                "global_batch_size": int(random.integers(1, 20)),
                "types": random.choice(["a", "b", "rare"], len(rows), p=[0.6, 0.37, 0.03]),
                "seed": seed,
                "shuffle": bool(random.integers(4)),
                "group_by_type": bool(random.integers(2)),
                "media_group_size": int(random.choice([1, 1, 3])),
                "max_pack_tokens": int(random.integers(60, 600)),
            },
        )


def even_rows(count, tokens=5):
    rows = np.zeros(count, COLUMNS)
    rows["tokens"] = rows["labels"] = tokens
    return rows


def steps(rows, options, world_size=1, accumulation=1, epoch=0, first_step=0, fit=None):
    """For each step, the packs of all ranks."""
    ranks = []
    for rank in range(world_size):
        sampler = GroupBatchSampler(rows, **options, rank=rank, world_size=world_size, accumulation=accumulation)
        if fit:
            sampler.fit_accumulation(fit)
        sampler.set_epoch(epoch, first_step)
        ranks.append(list(sampler))
        assert len(ranks[-1]) == len(ranks[0]) == len(sampler) - first_step * sampler.accumulation
    size = sampler.accumulation
    return [[pack for rank in ranks for pack in rank[at : at + size]] for at in range(0, len(ranks[0]), size)]


def members(packs):
    return sorted(row for pack in packs for row in pack)


def cost(rows, pack):
    prefixes = {int(rows["prefix_key"][row]): rows["prefix_tokens"][row] for row in pack}
    return (rows["tokens"][pack] - rows["prefix_tokens"][pack]).sum() + sum(prefixes.values())


def test_every_row_comes_once_in_steps_that_ranks_and_accumulation_do_not_change():
    for random, rows, options in cases():
        epoch, world_size, accumulation = map(int, random.integers([0, 2, 1], 5))
        plain, divided = steps(rows, options, epoch=epoch), steps(rows, options, world_size, accumulation, epoch)
        assert members(map(members, plain)) == list(range(len(rows)))
        assert list(map(members, divided)) == list(map(members, plain))
        assert steps(rows, options, world_size, accumulation, epoch, first_step=1) == divided[1:]
        for packs in divided:
            held = members(packs)
            assert {(pack.step.rows, pack.step.labels) for pack in packs} == {(len(held), rows["labels"][held].sum())}
            assert sum(map(bool, packs)) >= min(world_size, len(held))
            assert len(set(options["types"][held])) == 1 or not options["group_by_type"]
        pools = Counter(options["types"]).values() if options["group_by_type"] else [len(rows)]
        assert len(plain) == sum(math.ceil(count / options["global_batch_size"]) for count in pools)


def test_the_order_depends_on_seed_and_epoch_only_when_shuffled():
    def order(epoch=0, **options):
        return [members(packs) for packs in steps(even_rows(40), {"global_batch_size": 8} | options, epoch=epoch)]

    assert order() == order() != order(seed=1) and order() != order(epoch=1)
    assert order(3, shuffle=False, seed=1) == np.arange(40).reshape(5, 8).tolist()


def test_weights_repeat_rows_and_rotate_through_fractions():
    weights = np.repeat([2, 0.25, 1.5], 8)
    for _, _, options in cases(10):
        options |= {"types": np.repeat(["a", "b", "a"], 8), "weights": weights}
        epochs = [members(map(members, steps(even_rows(24), options, epoch=epoch))) for epoch in range(4)]
        for epoch in epochs:
            assert np.bincount(epoch, minlength=24).reshape(3, 8).sum(axis=1).tolist() == [16, 2, 12]
        assert np.bincount(members(epochs)).tolist() == (4 * weights).tolist()


def test_media_groups_fill_steps_with_rows_about_one_image():
    rows = np.zeros(96, COLUMNS)
    rows["tokens"], rows["media_key"] = 5, np.random.default_rng(0).permutation(96) % 12 + 1
    for size, expected in [(4, {4, 8}), (8, {8})]:
        plan = steps(rows, {"global_batch_size": 8, "media_group_size": size})
        assert {n for packs in plan for n in Counter(rows["media_key"][members(packs)]).values()} <= expected
    assert all(len(set(rows["media_key"][members(packs)])) > 2 for packs in steps(rows, {"global_batch_size": 8}))


@pytest.mark.parametrize("epochs", [3, math.inf])
def test_packs_fit_once_the_accumulation_is_fitted(epochs):
    for random, rows, options in cases(120):
        options["weights"] = random.choice([1, random.choice([1, 2.5])], len(rows))
        world_size = int(random.integers(1, 4))
        for epoch in range(3):
            fitted = steps(rows, options, world_size, epoch=epoch, fit=epochs)
            assert list(map(members, fitted)) == list(map(members, steps(rows, options, epoch=epoch)))
            for pack in (pack for packs in fitted for pack in packs if len(pack) > 1):
                assert cost(rows, pack) <= options["max_pack_tokens"]


def test_the_accumulation_is_no_higher_than_needed():
    sampler = GroupBatchSampler(even_rows(64, 100), 32, max_pack_tokens=400, world_size=2)
    sampler.fit_accumulation(1)
    assert sampler.accumulation == 4 and {len(pack) for pack in sampler} == {4}


def test_rows_with_one_prefix_stay_together_when_they_fit():
    for random, rows, options in cases():
        for packs in steps(rows, options | {"max_pack_tokens": 10**6}, accumulation=int(random.integers(2, 5))):
            keys = [key for pack in packs for key in set(rows["prefix_key"][pack]) if key]
            assert len(keys) == len(set(keys))


@pytest.mark.parametrize("padded", [False, True])
def test_evaluation_packs_cover_each_row_once(padded):
    for random, rows, options in cases():
        world_size, limit = int(random.integers(1, 4)), options["max_pack_tokens"]
        splitter = Splitter(rows, limit, world_size, share_prefixes=True)
        ranks = [sum(evaluation_steps(splitter, 4 * world_size, rank, padded), []) for rank in range(world_size)]
        assert members(map(members, ranks)) == list(range(len(rows))) and len(set(map(len, ranks))) == 1
        for pack in (pack for packs in ranks for pack in packs if len(pack) > 1):
            assert (len(pack) * rows["tokens"][pack].max() if padded else cost(rows, pack)) <= limit


@pytest.mark.parametrize(
    "options", [{"types": ["a"]}, {"weights": [1]}, {"rank": 1}, {"rows": [5, 5]}, {"global_batch_size": 0}]
)
def test_wrong_arguments_are_refused(options):
    with pytest.raises(UserError, match="The sampler"):
        GroupBatchSampler(**{"rows": even_rows(2), "global_batch_size": 2} | options)
