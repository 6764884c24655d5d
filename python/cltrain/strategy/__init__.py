"""What a method is made of: `Strategy`, `Plugin`, `LossTerm`, `Step`, `Memory` and the registry."""
