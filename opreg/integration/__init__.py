"""How operators work inside torch.compile, autograd and torch.distributed, all derived from their specs."""
