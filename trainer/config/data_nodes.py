from .schema import HUGGINGFACE, held_out_nodes, is_set, named_nodes, sampler_key  # noqa: F401
