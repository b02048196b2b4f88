"""A pass over a compiled graph, for models that add their residual before they call a norm."""

import operator

import torch
from torch import fx


def fold_residuals(graph: fx.Graph) -> None:
    """rms_norm(a + b) becomes rms_norm(a, residual=b), whose second result replaces the sum. No bit changes."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for norm in graph.find_nodes(op="call_function", target=torch.ops.nvrtc_kernels.rms_norm.default):
        added, weight, eps, residual, offset = norm.args
        if residual is not None or not _is_plain_sum(added) or any(order[user] < order[norm] for user in added.users):
            continue
        norm.args = added.args[0], weight, eps, added.args[1], offset
        (y,) = norm.meta["val"]
        with y.fake_mode:
            norm.meta["val"] = [y, torch.empty_like(y)]
        with graph.inserting_after(norm):
            total = graph.call_function(operator.getitem, (norm, 1))
        total.meta["val"] = norm.meta["val"][1]
        added.replace_all_uses_with(total)
        graph.erase_node(added)


def _is_plain_sum(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or not node.meta["val"].is_contiguous():
        return False
    total, terms = node.meta["val"], [each.meta["val"] for each in node.args if isinstance(each, fx.Node)]
    return len(terms) == 2 and all(str(term.shape) == str(total.shape) and term.dtype == total.dtype for term in terms)
