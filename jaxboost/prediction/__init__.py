"""From rows to predictions: what a fitted model holds, its inverse link, and smooth scores."""
