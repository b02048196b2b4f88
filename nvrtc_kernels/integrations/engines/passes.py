"""Passes over a compiled graph, which join a norm with what lies before it and after it."""

import operator
from typing import Any

import torch
from torch import fx

from ...ops.linear import normed  # noqa: F401 (it defines the op)

_OPS, _VIEWS = torch.ops.nvrtc_kernels, (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def fuse_norms(graph: fx.Graph) -> None:
    fold_residuals(graph)
    join_linear_layers(graph)
    join_earlier_layers(graph)


def fold_residuals(graph: fx.Graph) -> None:
    """rms_norm(a + b) becomes rms_norm(a, residual=b), whose second result replaces the sum."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for norm in graph.find_nodes(op="call_function", target=_OPS.rms_norm.default):
        added, weight, eps, residual, offset = norm.args
        if residual is not None or not _is_plain_sum(added) or any(order[user] < order[norm] for user in added.users):
            continue
        _rewrite(norm, norm.target, added.args[0], weight, eps, added.args[1], offset)
        (y,) = norm.meta["val"]
        with y.fake_mode:
            norm.meta["val"] = [y, torch.empty_like(y)]
        with graph.inserting_after(norm):
            total = graph.call_function(operator.getitem, (norm, 1))
        total.meta["val"] = norm.meta["val"][1]
        added.replace_all_uses_with(total)
        graph.erase_node(added)


def join_linear_layers(graph: fx.Graph) -> None:
    """linear(rms_norm(x)) becomes norm_linear(x), if nothing else uses the norm's y."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for layer in graph.find_nodes(op="call_function", target=_OPS.linear.default):
        path, rest = _views_back_from(layer.args[0]), layer.args[1:]
        if path[-1].target is not operator.getitem or path[-1].args[1] or any(len(node.users) > 1 for node in path):
            continue
        y, norm = path[-1], path[-1].args[0]
        if norm.target is not _OPS.rms_norm.default or sum(user.args[1] == 0 for user in norm.users) > 1:
            continue
        normed_value, product = y.meta["val"], layer.meta["val"]
        is_late = any(isinstance(each, fx.Node) and order.get(each, len(order)) > order[norm] for each in rest)
        if is_late or normed_value.shape[-1] != path[0].meta["val"].shape[-1] or (len(path) > 1 and product.dim() != 2):
            continue
        _rewrite(norm, _OPS.norm_linear.default, norm.args[0], *rest, *norm.args[1:])
        with product.fake_mode:
            y.meta["val"] = product.new_empty((*normed_value.shape[:-1], product.shape[-1]))
        norm.meta["val"] = [y.meta["val"], *norm.meta["val"][1:]]
        if len(path) > 1:
            _rewrite(layer, _VIEWS[1], y, [-1, int(product.shape[-1])])
        else:
            layer.replace_all_uses_with(y)
            graph.erase_node(layer)
        for view in path[:-1]:
            graph.erase_node(view)


def join_earlier_layers(graph: fx.Graph) -> None:
    """norm_linear(linear(x), residual=r) becomes linear_norm_linear(x), if nothing else uses the first product."""
    for norm in graph.find_nodes(op="call_function", target=_OPS.norm_linear.default):
        terms, rest = (norm.args[0], norm.args[-2]), norm.args[1:]
        for product, residual in (terms, terms[::-1]) if terms[1] is not None else ():
            path = _views_back_from(product)
            if (layer := path[-1]).target is not _OPS.linear.default or any(len(node.users) > 1 for node in path):
                continue
            x, shape = layer.args[0], product.meta["val"].shape
            if product is residual or shape[-1] != layer.meta["val"].shape[-1]:
                continue
            if str(shape) != str(layer.meta["val"].shape):
                if len(shape) != 3 or str(shape[0]) != "1":  # a model from transformers has a batch of one
                    continue
                x = _with_batch_of_one(graph, x, norm)
            _rewrite(norm, _OPS.linear_norm_linear.default, x, *layer.args[1:], *rest[:-2], residual, rest[-1])
            for node in path:
                graph.erase_node(node)
            break


def _with_batch_of_one(graph: fx.Graph, x: fx.Node, before: fx.Node) -> fx.Node:
    shape = [1, -1, int(x.meta["val"].shape[-1])]
    with graph.inserting_before(before), x.meta["val"].fake_mode:
        view = graph.call_function(_VIEWS[1], (x, shape))
        view.meta["val"] = x.meta["val"].reshape(shape)
    return view


def _views_back_from(node: Any) -> list[Any]:
    """It ends with the first node that is no view."""
    return [node, *_views_back_from(node.args[0])] if node.target in _VIEWS else [node]


def _rewrite(node: fx.Node, target: Any, *arguments: Any) -> None:
    node.target, node.args = target, arguments
    node.meta.pop("eager_input_vals", None)  # inductor would match their strides with the new arguments


def _is_plain_sum(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or not node.meta["val"].is_contiguous():
        return False
    total, terms = node.meta["val"], [each.meta["val"] for each in node.args if isinstance(each, fx.Node)]
    return len(terms) == 2 and all(str(term.shape) == str(total.shape) and term.dtype == total.dtype for term in terms)
