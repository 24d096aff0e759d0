"""The search of autograd's graph."""

import torch

from backsweep._torch import edge_of, frontier, leaf_of, walk


def diamond():
    x = torch.ones(2, requires_grad=True)
    a, b = x.sin().unbind()
    return x, a, b, (a.exp() + a * b) * 2


def test_each_node_comes_once_and_after_all_that_it_leads_to():
    x, _, _, y = diamond()
    found = walk([y.grad_fn, None, y.grad_fn])
    order = list(found)
    assert len(order) == 7
    assert leaf_of(order[0]) is x
    for place, (node, edges) in enumerate(found.items()):
        assert edges == node.next_functions
        assert all(child in order[:place] for child, _ in edges if child is not None)


def test_stop_leaves_out_a_node_and_cut_only_an_edge():
    _, a, b, y = diamond()
    assert len(walk([y.grad_fn], stop=lambda node: node is a.grad_fn)) == 4
    assert walk([y.grad_fn], stop=lambda _: True) == {}
    assert len(walk([y.grad_fn], cut={edge_of(a)})) == 7
    assert len(walk([y.grad_fn], cut={edge_of(a), edge_of(b)})) == 4


def test_frontier_has_each_edge_into_a_node():
    x, a, b, y = diamond()
    assert frontier(y, lambda node: node is a.grad_fn) == {(a.grad_fn, 0), (a.grad_fn, 1)}
    assert frontier(b, lambda _: True) == {(a.grad_fn, 1)}
    assert frontier(y, lambda _: False) == set()
    assert frontier(x, lambda node: leaf_of(node) is x) == {edge_of(x)}


def test_a_graph_deeper_than_the_stack():
    y = torch.ones((), requires_grad=True)
    for _ in range(3000):
        y = y + y
    assert len(walk([y.grad_fn])) == 3001
