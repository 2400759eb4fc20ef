"""What the installed transformers makes of a config."""

from torch.torch_version import TorchVersion


def is_older_than(version: str) -> bool:
    """False if transformers is not installed."""
    try:
        import transformers
    except ImportError:
        return False
    return bool(TorchVersion(transformers.__version__) < version)
