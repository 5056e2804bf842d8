"""What the pretend GPU runs in place of the kernels that only CUDA has."""

import torch

aten = torch.ops.aten


def _require_flash_rules(query, key, value, query_bounds, key_bounds, most_queries, most_keys):
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.is_contiguous() and key_bounds.is_contiguous()
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys


def _sequences(query, key, value, query_bounds, key_bounds, is_causal, scale, window):
    """Each one's queries, keys, values and probabilities, heads first. Masks are aligned at the bottom right."""
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    for states in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        q, k, v = (it.float().repeat_interleave(query.shape[1] // it.shape[1], 1).transpose(0, 1) for it in states)
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        left, right = (size if size >= 0 else torch.inf for size in window or (-1, -1))
        hidden = (ahead > (0 if is_causal else right)) | (-ahead > left)
        yield q, k, v, (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


def _varlen(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal=False, scale=None, window=None, *_
):
    _require_flash_rules(query, key, value, query_bounds, key_bounds, most_queries, most_keys)
    assert window not in (None, [-1, -1]), "on an H100 this call would go to cuDNN, and build a plan for each shape"
    sequences = _sequences(query, key, value, query_bounds, key_bounds, causal, scale, window)
    output = torch.cat([probabilities @ v for _, _, v, probabilities in sequences], 1).transpose(0, 1)
    return (
        output.contiguous().to(query.dtype),
        torch.zeros(query.shape[1], len(query)),
        torch.zeros(2, dtype=torch.uint64),
    )


def _varlen_backward(grad, query, key, value, output, lse, query_bounds, key_bounds, *others):
    _, _, causal, _, scale, window = (*others, None, None)[:6]
    assert grad.dtype == query.dtype
    sequences, parts = _sequences(query, key, value, query_bounds, key_bounds, causal, scale, window), []
    for (q, k, v, p), d in zip(
        sequences, grad.float().transpose(0, 1).split(query_bounds.diff().tolist(), 1), strict=True
    ):
        of_probabilities = d @ v.mT
        of_scores = p * (of_probabilities - (of_probabilities * p).sum(-1, keepdim=True)) * scale
        parts.append((of_scores @ k, of_scores.mT @ q, p.mT @ d))
    return tuple(
        torch.cat(own, 1).unflatten(0, (states.shape[1], -1)).sum(1).transpose(0, 1).contiguous().to(states.dtype)
        for own, states in zip(zip(*parts, strict=True), (query, key, value), strict=True)
    )


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value = (states.to(torch.get_autocast_dtype("cuda")) for states in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    with torch.autocast("cuda", enabled=False):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _in_fp32(operator):
    def run(*args, **kwargs):
        return operator(*(it.float() if torch.is_tensor(it) else it for it in args), **kwargs).to(args[0].dtype)

    return run


def _widening(operator):
    """Only on CUDA can a softmax read half precision and write fp32."""
    return lambda values, dim, to_float: operator(values.float() if to_float else values, dim, False)


def _narrowing(operator):
    return lambda grad, output, dim, dtype: operator(grad, output, dim, grad.dtype).to(dtype)


def _bmm(left, right, out_dtype=None, **options):
    """Only CUDA multiplies 16-bit values into fp32."""
    assert left.dtype == right.dtype
    return torch.bmm(left.to(out_dtype), right.to(out_dtype)) if out_dtype else torch.bmm(left, right, **options)


KERNELS = {
    "bmm": _bmm,
    "_softmax": _widening(aten._softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_varlen_attn": _varlen,
    "_varlen_attn_backward": _varlen_backward,
    "_fused_sdp_choice": lambda *_, **__: 0,
    "histc": _in_fp32(aten.histc),
}
