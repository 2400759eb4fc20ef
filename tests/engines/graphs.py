"""What the tests of compiled models share."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
CAUSAL = torch.full((1, 1, 11, 11), torch.finfo(torch.float32).min).triu(1)


def recording_backend():
    """A backend of torch.compile whose `graphs` are those that Inductor would get."""

    def keep(graph, inputs):
        graph.graph.eliminate_dead_code()
        backend.graphs.append(graph)
        return make_boxed_func(graph.forward)

    def backend(graph, inputs):
        return aot_autograd(fw_compiler=keep)(graph, inputs)

    torch.compiler.reset()
    backend.graphs = []
    return backend


def calls(graph, name):
    return [node for node in graph.graph.nodes if name in str(node.target)]


def real_logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]
