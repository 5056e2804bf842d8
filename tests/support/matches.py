"""Queries and documents, and their plain computation: stock transformers, one unpadded item at a time."""

import torch
import torch.nn.functional as F
from chats import chat, stock_inputs

INSTRUCTION = "Represent the user's input."


def matches_of(rows):
    """From the mixed rows' media. Documents and one query recur; there are hard negatives, and a video."""
    a, (b, c), clip = rows[0]["images"][0], rows[4]["images"], rows[3]["videos"][0]
    return [
        {"query": "A square", "positive": {"image": a}, "negatives": [{"image": b}, "Nothing at all"]},
        {"query": "Two and two?", "positive": "Four"},
        {"query": "Square noise", "positive": {"image": a}},
        {"query": {"image": c}, "positive": {"text": "Tall", "image": c}, "negatives": ["Four"]},
        {"query": "It flickers", "positive": {"video": clip}, "negatives": [{"image": a}]},
        {"query": "A square", "positive": {"text": "Wide", "image": b}},
        {"query": {"video": clip, "text": "How long?"}, "positive": ["3 s", "Three seconds"]},
        {"query": "Twice two?", "positive": "Four", "negatives": ["Five"]},
    ]


def stock_vector(model, processor, item, instruction=INSTRUCTION):
    item = {"text": item} if isinstance(item, str) else item
    kinds = [kind for kind in ("video", "image") if kind in item]
    row = chat("".join(f"<{kind}>" for kind in kinds) + item.get("text", ""), "", **{f"{k}s": [item[k]] for k in kinds})
    row["messages"].insert(0, {"role": "system", "content": instruction})
    inputs, _ = stock_inputs(processor, row, prompt_only=True)
    end = processor.tokenizer.convert_tokens_to_ids("<|endoftext|>")
    for name, value in {"input_ids": end, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        if name in inputs:
            inputs[name] = F.pad(inputs[name], (0, 1), value=value)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return F.normalize(inner.model(**inputs, use_cache=False).last_hidden_state[0, -1], dim=0)


def positives_of(row):
    return row["positive"] if isinstance(row["positive"], list) else [row["positive"]]


def documents_of(rows):
    listed = [document for row in rows for document in positives_of(row) + row.get("negatives", [])]
    return [document for place, document in enumerate(listed) if document not in listed[:place]]


def stock_matching_loss(model, processor, rows, instruction, temperature=0.05, margin=None, sizes=((None, 1),)):
    documents = documents_of(rows)
    vectors = [stock_vector(model, processor, document) for document in documents]
    total = 0
    for row in rows:
        query = stock_vector(model, processor, row["query"], instruction)
        relevant = [found for other in rows if other["query"] == row["query"] for found in positives_of(other)]
        for positive in positives_of(row):
            for size, weight in sizes:
                cosines = [F.cosine_similarity(query[:size], vector[:size], dim=0) for vector in vectors]
                right = cosines[documents.index(positive)]
                wrong = [cosine for cosine, found in zip(cosines, documents, strict=True) if found not in relevant]
                wrong = [cosine for cosine in wrong if margin is None or cosine <= right + margin]
                loss = -(torch.stack([right, *wrong]) / temperature).log_softmax(0)[0]
                total = total + weight * loss / len(positives_of(row))
    return total / len(rows)
