"""torchdata's chain methods (its functional forms), and the classes that stand for them."""
