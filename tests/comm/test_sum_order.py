from gpujobs.comm import sum_order


def _bracketed(start, stop):
    terms = {(i - start, i - start + 1): str(i) for i in range(start, stop)}
    return sum_order.fold(terms, "({}+{})".format)


def test_the_order_depends_only_on_the_number_of_terms():
    assert _bracketed(0, 7) == "(((0+1)+(2+3))+((4+5)+6))"
    for terms in range(1, 34):
        for ranks in range(1, 10):
            held = {node: _bracketed(*node) for nodes in sum_order.share_out(terms, ranks) for node in nodes}
            assert sum_order.fold(held, "({}+{})".format) == _bracketed(0, terms)
