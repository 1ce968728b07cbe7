"""Matrix products."""

from string import ascii_letters

from moniqua.autodiff.backward import unbroadcast
from moniqua.autodiff.builder import Builder, Unsupported
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, lowering, rule


def swap_last(b: Builder, x: str, rank: int) -> str:
    return b.transpose(x, *range(rank - 2), rank - 1, rank - 2)


@rule("Gemm")
def gemm(b: Builder, node: Node, grad: str) -> Gradients:
    left, right, bias = node.inputs[0], node.inputs[1], node.input(2)
    flip_left, flip_right = node.get("transA", 0), node.get("transB", 0)

    def product(first: str, second: str, flip_first: int, flip_second: int) -> str:
        return b.op("Gemm", first, second, transA=flip_first, transB=flip_second, alpha=node.get("alpha"))

    grads = [
        product(right, grad, flip_right, 1) if flip_left else product(grad, right, 0, 1 - flip_right),
        product(grad, left, 1, flip_left) if flip_right else product(left, grad, 1 - flip_left, 0),
    ]
    if bias in b.varying:
        summed = unbroadcast(b, grad, node.output, bias)
        grads.append(summed if node.get("beta", 1.0) == 1 else b.mul(summed, node.get("beta")))
    return grads


@rule("MatMul")
def matmul(b: Builder, node: Node, grad: str) -> Gradients:
    left, right = node.inputs
    if b.rank(right) == 2:  # For a layer's weights, one large product also sums over the batch.
        inner, outer = b.dims(right)
        rows, grad_rows = b.reshape(left, [-1, inner]), b.reshape(grad, [-1, outer])
        source = b.producers.get(right)
        if (
            source
            and source.op == "Transpose"
            and source.inputs[0] in b.lean
            and source.get("perm") != [0, 1]
        ):
            # With no second reader, the runtime folds the Transpose into the product and copies nothing.
            to_left = b.op("Gemm", grad_rows, source.inputs[0])
        else:
            to_left = b.op("Gemm", grad_rows, right, transB=1)
        return [b.reshape_like(to_left, left), b.op("Gemm", rows, grad_rows, transA=1)]
    if b.rank(right) == 1:
        right, grad = b.op("Unsqueeze", right, [1]), b.op("Unsqueeze", grad, [-1])
    if b.rank(left) == 1:
        left, grad = b.op("Unsqueeze", left, [0]), b.op("Unsqueeze", grad, [-2])
    to_left = b.op("MatMul", grad, swap_last(b, right, b.rank(right)))
    to_right = b.op("MatMul", swap_last(b, left, b.rank(left)), grad)
    grads = [unbroadcast(b, to_left, to_left, left), unbroadcast(b, to_right, to_right, right)]
    return [
        part if b.rank(name) > 1 else b.reshape(part, [-1])
        for part, name in zip(grads, node.inputs, strict=True)
    ]


@lowering("Einsum")
def spell_out(b: Builder, node: Node) -> list[str]:
    """Rewrite the equation with no ellipsis and with an explicit output."""
    equation = node.get("equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    terms = given.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    hidden = [b.rank(x) - len(term.replace("...", "")) for x, term in zip(node.inputs, terms, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("takes a diagonal")
    return [b.op("Einsum", *node.inputs, equation=f"{','.join(terms)}->{result.replace('...', spare)}")]


@rule("Einsum")
def einsum(b: Builder, node: Node, grad: str) -> Gradients:
    given, result = node.get("equation").split("->")
    terms = given.split(",")
    grads = []
    for index, (x, term) in enumerate(zip(node.inputs, terms, strict=True)):
        others = [result, *terms[:index], *terms[index + 1 :]]
        kept = "".join(letter for letter in term if letter in "".join(others))
        operands = [grad, *node.inputs[:index], *node.inputs[index + 1 :]]
        part = b.op("Einsum", *operands, equation=f"{','.join(others)}->{kept}")
        if kept != term:  # axes that only this input has were summed over
            part = b.op("Unsqueeze", part, [axis for axis, letter in enumerate(term) if letter not in kept])
        part = b.sum(part, [axis for axis, size in enumerate(b.shape(x)) if size == 1], keepdims=True)
        grads.append(b.op("Expand", part, b.op("Shape", x)))
    return grads
