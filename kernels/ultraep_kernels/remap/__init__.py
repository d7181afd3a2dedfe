"""The kernels that turn the router's logical expert ids into physical expert ids.

A planned batch runs `count`, then `split` if there are redundant experts, then the planner, and then `reroute`.
Any other batch runs only `lookup`, or `choose` if it is very small and there are redundant experts.
Ranks whose ids can differ first run `mark`, and sum its result.

`waterfill` can then add the shared expert.

A batch is *distributed* if each rank sees only its own tokens. Otherwise every rank sees all of them.
"""
