"""Passes over a compiled graph, which join a norm with what lies before it and after it. No bit changes."""

import operator
from typing import Any

import torch
from torch import fx

from ...ops.linear import normed  # noqa: F401 (it defines the op)

_OPS, _VIEWS = torch.ops.nvrtc_kernels, (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def fuse_norms(graph: fx.Graph) -> None:
    fold_residuals(graph)
    join_linear_layers(graph)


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
        path, rest = [layer.args[0]], layer.args[1:]
        while path[-1].target in _VIEWS:
            path.append(path[-1].args[0])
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


def _rewrite(node: fx.Node, target: Any, *arguments: Any) -> None:
    node.target, node.args = target, arguments
    node.meta.pop("eager_input_vals", None)  # inductor would match their strides with the new arguments


def _is_plain_sum(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or not node.meta["val"].is_contiguous():
        return False
    total, terms = node.meta["val"], [each.meta["val"] for each in node.args if isinstance(each, fx.Node)]
    return len(terms) == 2 and all(str(term.shape) == str(total.shape) and term.dtype == total.dtype for term in terms)
