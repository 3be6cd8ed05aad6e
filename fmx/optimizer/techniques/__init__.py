"""The ways to make a model faster. `search.TECHNIQUES` orders them."""
