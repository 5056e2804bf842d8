import json
import math
import random

import numpy as np
import pytest
import torch

from vl_lightning.data.row import Row, Turn, Video
from vl_lightning.errors import RowError, UserError
from vl_lightning.heads import Classification, Regression, RowStates, TemporalGrounding
from vl_lightning.heads.grounding_network import Outputs
from vl_lightning.heads.grounding_points import Pyramid

HIDDEN = 16
PETS = ["cat", "dog", "fish"]
SMALL = {"width": 32, "layers": 2, "attention_heads": 2}


def built(head, hidden=HIDDEN):
    torch.manual_seed(0)
    head.build(hidden)
    return head


def row(spans=(), video=True, **fields):
    return Row((Turn("user", (Video("a.mp4"), "when?") if video else ("when?",)),), spans=spans, fields=fields)


def clip(frames, query, times=None):
    """One step a second, unless times are given."""
    times = times or [step + 0.5 for step in range(len(frames))]
    return RowStates(query, dict.fromkeys(TemporalGrounding.tokens, query), frames, times, (0, times[-1] + 0.5))


def random_clips(dtype=torch.float32):
    torch.manual_seed(1)
    return [clip(torch.randn(n, HIDDEN).to(dtype), torch.randn(HIDDEN).to(dtype)) for n in (1, 5, 19, 8)]


def passing_states_through(head, *outputs):
    built(head, len(outputs[0]))
    head.output.load_state_dict({"weight": torch.eye(len(outputs[0])), "bias": torch.zeros(len(outputs[0]))})
    return [RowStates(torch.tensor(values), {}) for values in outputs]


@pytest.mark.parametrize(
    "head, value, expected",
    [
        *[(Classification(PETS, field="y"), value, "dog") for value in ("dog", " dog ", 1, "1", 1.0)],
        *[(Classification(num_labels=2, field="y"), value, 1) for value in (1, "1.0", True)],
        (Classification(["true", "false"], field="y"), True, "true"),
        (Classification(["1", "2", "3"], field="y"), 2.0, "2"),
        *[
            (Classification(PETS, field="y", multi_label=True), value, ["cat", "fish"])
            for value in (["fish", "cat"], [0, 2], "cat, fish", '["cat", "fish"]')
        ],
        (Classification(PETS, field="y", multi_label=True), [], []),
        *[(Regression("y"), value, 0.0) for value in (0, "0.0", [0])],
        *[(Regression("y", size=2), value, [1, -2.5]) for value in ([1, "-2.5"], "[1, -2.5]", "1,-2.5")],
        *[(head, value, None) for head in (Regression("y"), Classification(PETS, field="y")) for value in (None, "")],
    ],
)
def test_targets(head, value, expected):
    assert head.target(row(y=value)) == expected


@pytest.mark.parametrize(
    "head, bad, message",
    [
        (Classification(PETS), row(label="dgo g"), "unknown label"),
        (Classification(PETS), row(label="dogs"), "Did you mean 'dog'"),
        (Classification(PETS), row(label=["cat"]), "set multi_label"),
        (Classification(["1", "2"]), row(label=0), "unknown label"),
        *[(Classification(num_labels=3), row(label=value), "unknown label") for value in (3, -1, 0.5, {}, math.nan)],
        (Classification(PETS, multi_label=True), row(label=[0, 1, 0]), "repeated label"),
        *[(Regression(), row(target=value), "one finite") for value in ("x", "nan", [1, 2], {}, 10**400, 1e30, "[1")],
        (Regression(size=2), row(target=1), "list of 2"),
        (TemporalGrounding(), row(((1, 2),), video=False), "no video"),
        *[(TemporalGrounding(), row((span,)), "bad span") for span in ((2, 1), (-1, 1), (0, math.nan))],
    ],
)
def test_bad_targets(head, bad, message):
    with pytest.raises(RowError, match=message):
        head.target(bad)


@pytest.mark.parametrize(
    "kind, settings",
    [
        *[(Classification, {"labels": labels}) for labels in (None, ["a"], ["a", "a"], "ab")],
        (Classification, {"labels": PETS, "num_labels": 2}),
        (Regression, {"size": 0}),
        *[
            (TemporalGrounding, {key: value})
            for key, value in {
                "width": 30,
                "attention_heads": 0,
                "strides": [],
                "dropout": 1,
                "nms_iou": 2,
                "focal_weight": -1,
            }.items()
        ],
    ],
)
def test_bad_settings(kind, settings):
    with pytest.raises(UserError, match=f"model.heads: {kind.__name__}"):
        kind(**settings)


def test_single_label_values():
    head = Classification(PETS)
    states = passing_states_through(head, [0, math.log(2), 0], [math.log(8), 0, 0])
    assert head.loss(states, ["dog", "fish"]).tolist() == pytest.approx([math.log(2), math.log(10)])
    assert head.predict(states) == ["dog", "cat"]
    assert [head.score("dog", target) for target in ("dog", "cat")] == [{"accuracy": 1}, {"accuracy": 0}]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_0_or_1_for_each_class_is_read_only_when_the_head_says_so(multi_label):
    with pytest.raises(RowError, match="one_hot: true"):
        Classification(["cat", "dog"], multi_label=multi_label).target(row(label=[0, 1]))
    head = Classification(["cat", "dog"], multi_label=multi_label, one_hot=True)
    targets = [head.target(row(label=value)) for value in ([0, 1], "1, 0")]
    assert targets == ([["dog"], ["cat"]] if multi_label else ["dog", "cat"])
    assert Classification(["cat", "dog"], multi_label=True, one_hot=False).target(row(label=[0, 1])) == ["cat", "dog"]


def test_multi_label_values():
    head = Classification(PETS, multi_label=True)
    states = passing_states_through(head, *[[math.log(3), math.log(3), -math.log(3)]] * 2)
    right, wrong = -math.log(0.75), -math.log(0.25)
    assert head.loss(states, [["cat", "dog"], []]).tolist() == pytest.approx([right, (right + 2 * wrong) / 3])
    assert head.predict(states)[0] == ["cat", "dog"]
    assert head.score(["cat", "dog"], ["cat"]) == {"accuracy": 0, "f1": 2 / 3}
    assert head.score([], []) == {"accuracy": 1, "f1": 1}


def test_regression_values():
    one, two = Regression(), Regression(size=2)
    states = passing_states_through(one, [1.0], [2.0])
    assert (one.loss(states, [1, 5]).tolist(), one.predict(states)) == ([0, 9], [1, 2])
    states = passing_states_through(two, [1.0, 2.0])
    assert (two.loss(states, [[0, 5]]).tolist(), two.predict(states)) == ([5], [[1, 2]])
    assert (one.score(2.0, 5.0), two.score([1, 2], [0, 5])) == ({"mae": 3, "mse": 9}, {"mae": 2, "mse": 5})


each_head = pytest.mark.parametrize(
    "make, targets",
    [
        (lambda: Classification(PETS), ["cat", "dog", "fish", "cat"]),
        (lambda: Classification(PETS, multi_label=True), [[], ["dog"], PETS, ["cat"]]),
        (lambda: Regression(), [1, 2, 3, 4]),
        (lambda: TemporalGrounding(**SMALL), [[[0, 1]], [[4.9, 5]], [[1, 3], [6, 18]], [[50, 60]]]),
    ],
    ids=["single", "multi", "regression", "grounding"],
)


@each_head
def test_a_row_does_not_depend_on_its_neighbours(make, targets):
    head, states = built(make()), random_clips()
    together = head.loss(states, targets)
    alone = torch.cat([head.loss([one], [target]) for one, target in zip(states, targets, strict=True)])
    torch.testing.assert_close(together, alone)
    gradients = [torch.autograd.grad(loss.sum(), list(head.parameters())) for loss in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    for one, prediction in zip(states, json.loads(json.dumps(head.predict(states))), strict=True):
        (single,) = head.predict([one])
        assert single == prediction or np.allclose(single, prediction, atol=1e-4)


@each_head
@pytest.mark.parametrize("weights, autocast", [(torch.float32, True), (torch.float32, False), (torch.bfloat16, False)])
def test_bf16(make, targets, weights, autocast):
    head = built(make())
    expected = head.loss(random_clips(), targets)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = head.to(weights).loss(random_clips(torch.bfloat16), targets)
        assert len(json.loads(json.dumps(head.predict(random_clips(torch.bfloat16)), allow_nan=False))) == 4
    torch.testing.assert_close(loss, expected, atol=0.03, rtol=0.03)  # This also checks that it is fp32.
    loss.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@each_head
def test_loss_never_reads_from_the_device(make, targets):
    # Reading a value from a tensor on the meta device raises.
    states = [clip(one.frames.to("meta"), one.end.to("meta")) for one in random_clips()]
    assert built(make()).to("meta").loss(states, targets).shape == (4,)


def with_outputs(head, logits, offsets, similarity):
    fixed = Outputs(*(torch.tensor([values], dtype=torch.float32) for values in (logits, offsets, similarity)))
    built(head).network.register_forward_hook(lambda *_: fixed)
    return head, [clip(torch.zeros(len(similarity), HIDDEN), torch.zeros(HIDDEN))]


# The span (1, 3) of four steps: the points at 1.5 and 2.5 are positive, with offsets (0.5, 1.5) and (1.5, 0.5).
FOCAL = (2 * 0.25 * 0.25**2 * -math.log(0.75) + 2 * 0.75 * 0.5**2 * math.log(2)) / 2
BOUNDARY = ((0.5 + 0.5) / 2 + (0 + 2) / 2) / 2
CONTRASTIVE = (-math.log(math.e / (math.e + 2)) - math.log(1 / 3)) / 2


@pytest.mark.parametrize(
    "weights, expected",
    [
        ({}, 5 * FOCAL + BOUNDARY + 0.05 * CONTRASTIVE),
        ({"focal_weight": 1, "boundary_weight": 0, "contrastive_weight": 0}, FOCAL),
        ({"focal_weight": 0, "contrastive_weight": 0}, BOUNDARY),
        ({"focal_weight": 0, "boundary_weight": 0, "contrastive_weight": 1}, CONTRASTIVE),
    ],
)
def test_grounding_loss_terms(weights, expected):
    head, states = with_outputs(
        TemporalGrounding(**SMALL, strides=(1,), **weights),
        logits=[0, math.log(3), math.log(3), 0],
        offsets=[[9, 9], [1, 1], [1.5, 2.5], [9, 9]],
        similarity=[0, 0.07, 0, 0],
    )
    assert head.loss(states, [head.target(row(((1, 3),)))]).item() == pytest.approx(expected)


@pytest.mark.parametrize("settings, kept", [({}, [0, 2]), ({"nms_iou": 0.9}, [0, 1, 2]), ({"max_spans": 1}, [0])])
def test_grounding_ranks_clamps_and_suppresses(settings, kept):
    head, states = with_outputs(
        TemporalGrounding(**SMALL, strides=(2,), **settings),
        logits=[-math.log(3), math.log(3), 0, 5],
        offsets=[[4, 0.5], [0.5, 2], [1.5, 0.5], [-1, -1]],  # From the centres 1, 3, 5 and 7. The last runs backwards.
        similarity=[0] * 8,
    )
    nothing, prediction = head.predict([RowStates(torch.zeros(HIDDEN), {}), *states])
    np.testing.assert_allclose(prediction, np.array([[2, 7, 0.75], [2, 6, 0.5], [0, 2, 0.25]])[kept], atol=1e-6)
    assert head.score(prediction, [[2, 12]]) == {"r1@0.3": 1, "r1@0.5": 1, "r1@0.7": 0, "miou": 0.5}
    assert nothing == [] and set(head.score(nothing, [[2, 12]]).values()) == {0}


@pytest.mark.parametrize("strides", [(1, 2, 4, 8), (1, 16), (4,)])
def test_any_span_on_uneven_steps_has_points_that_give_it_back(strides):
    rng = random.Random(0)
    for _ in range(200):
        times = sorted(rng.uniform(10, 70) for _ in range(rng.choice([1, 2, 7, 150])))
        start = rng.uniform(10, 69)
        end = min(70, start + rng.choice([0.01, 1, 10, 60]))
        pyramid = Pyramid(times, (10, 70), strides, len(times) + 3)
        targets = pyramid.targets([[start, end]])
        assert targets.inside.any() and not targets.positive[~targets.real].any()
        assert pyramid.spans(targets.positive, targets.offsets, 0.75, 5) == [pytest.approx([start, end, 1])]


def test_steps_meet_halfway_between_their_times():
    targets = Pyramid([1, 3, 11], (0, 12), (1,), 3).targets([[2, 7], [20, 30]])
    assert (targets.positive.tolist(), targets.offsets[1].tolist()) == ([0, 1, 0], [0.5, 0.5])


def test_grounding_shape_and_dropout_settings():
    network = built(TemporalGrounding()).network
    assert (len(network.blocks), network.norm.weight.numel(), network.strides) == (3, 256, [1, 2, 4, 8])
    first = built(TemporalGrounding(**SMALL)).predict(random_clips())
    assert built(TemporalGrounding(**SMALL | {"attention_heads": 4})).predict(random_clips()) != first
    dropping = built(TemporalGrounding(**SMALL, dropout=0.5))
    assert dropping.predict(random_clips()) != first == dropping.eval().predict(random_clips())


def two_event_clips(rng, count, ask_for_the_other=False):
    """Each clip shows two of three events; the query names one, in channels that the frames do not use."""
    states, targets = [], []
    for _ in range(count):
        steps = rng.randint(10, 20)
        middle, events = steps // 2, rng.sample(range(3), 2)
        spans = [[low + rng.randint(0, 1), high - rng.randint(0, 2)] for low, high in ((0, middle), (middle, steps))]
        rng.shuffle(spans)
        frames, query = 0.1 * torch.randn(steps, HIDDEN), 0.1 * torch.randn(HIDDEN)
        frames[:, 3] += 1
        for event, (start, end) in zip(events, spans, strict=True):
            frames[start:end, event] += 2
        query[8 + events[ask_for_the_other]] += 2
        states.append(clip(frames, query))
        targets.append(spans[:1])
    return states, targets


@pytest.mark.slow
def test_grounding_learns_to_follow_the_query():
    head, rng = built(TemporalGrounding(**SMALL)), random.Random(0)
    optimizer = torch.optim.Adam(head.parameters(), 3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        head.loss(*two_event_clips(rng, 16)).mean().backward()
        optimizer.step()

    def miou(states, targets):
        return np.mean([head.score(*pair)["miou"] for pair in zip(head.predict(states), targets, strict=True)])

    assert miou(*two_event_clips(rng, 64)) > 0.8
    assert miou(*two_event_clips(rng, 64, ask_for_the_other=True)) < 0.1
